# Prometheus rules. Every coordinator reports the same gauges, hence `max`; counters add up.
groups:
  - name: gantry
    rules:
      - alert: GantrySilent
        expr: absent(gantry_queue_depth)
        for: 5m
        annotations: { summary: "No coordinator reports; check the coordinators and Redis." }
      - alert: GantryNoWorkers
        expr: max(gantry_queue_depth) > 0 and max(gantry_slots_capacity) == 0
        for: 5m
        annotations: { summary: "Jobs are queued and no worker is connected." }
      - alert: GantrySlowQueue
        expr: histogram_quantile(0.9, sum by (le) (rate(gantry_queue_wait_seconds_bucket[30m]))) > 1800
        for: 15m
        annotations: { summary: "Jobs wait more than half an hour; add workers." }
      - alert: GantryLeasesExpiring
        expr: sum(increase(gantry_lease_expiries_total[15m])) > 3
        annotations: { summary: "Workers are dying or cut off; see `gantry workers ls`." }
      - alert: GantryOperatorErrors
        expr: sum(increase(gantry_outcomes_total{outcome="operator_error"}[1h])) > 3
        annotations: { summary: "A lane, image or key needs mending; see `gantry items ls --state escalated`." }
      - alert: GantryGateRefusals
        expr: sum(increase(gantry_gate_refusals_total[1h])) > 10
        annotations: { summary: "The gate refuses many changes; read the tickets behind them." }
      - alert: GantryForgeQuotaLow
        expr: min(gantry_forge_quota_remaining) < 250
        annotations: { summary: "The forge's API quota is nearly used up." }
      - alert: GantryUnpricedModel
        expr: sum(increase(gantry_unpriced_requests_total[1h])) > 0
        annotations: { summary: "A model has no price, so costs are understated; add it to `coordinator.prices`." }
