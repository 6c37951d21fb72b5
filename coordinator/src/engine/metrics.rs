//! The coordinator's metrics. Every label has a few fixed values.

use std::sync::{Arc, LazyLock, Weak};
use std::time::{Duration, UNIX_EPOCH};

use futures::FutureExt;
use futures::future::BoxFuture;
use gantry_proto::trace;
use opentelemetry::metrics::{Counter, Histogram};
use opentelemetry::{KeyValue, global};

use super::Engine;
use crate::flow::{Effect, Item, Job, Outcome, State, Usage};
use crate::ids::Time;

pub(super) struct Metrics {
    pub lease_expiries: Counter<u64>,
    queue_wait: Histogram<f64>,
    outcomes: Counter<u64>,
    gate_refusals: Counter<u64>,
    tokens: Counter<u64>,
    cost: Counter<f64>,
    unpriced: Counter<u64>,
}

pub(super) static METRICS: LazyLock<Metrics> = LazyLock::new(|| {
    let meter = global::meter("gantry");
    // Each series starts at zero, or a rate would miss its first event.
    let counter = |name| {
        let counter = meter.u64_counter(name).build();
        counter.add(0, &[]);
        counter
    };
    let seconds = vec![0.01, 0.1, 1.0, 10.0, 60.0, 300.0, 1800.0, 7200.0];
    let metrics = Metrics {
        lease_expiries: counter("gantry.lease.expiries"),
        gate_refusals: counter("gantry.gate.refusals"),
        unpriced: counter("gantry.unpriced.requests"),
        queue_wait: meter.f64_histogram("gantry.queue.wait").with_unit("s").with_boundaries(seconds).build(),
        outcomes: meter.u64_counter("gantry.outcomes").build(),
        tokens: meter.u64_counter("gantry.tokens").build(),
        cost: meter.f64_counter("gantry.cost.usd").build(),
    };
    Outcome::ALL.iter().for_each(|outcome| metrics.outcome(outcome.name(), 0));
    metrics.spend(Usage::default());
    metrics
});

impl Metrics {
    pub fn count(&self, committed: &[Effect]) {
        for effect in committed {
            match effect {
                Effect::Count { name, by } if name == "gate_refusals" => self.gate_refusals.add(*by, &[]),
                Effect::Count { name, by } if let Some(outcome) = name.strip_prefix("outcome/") => {
                    self.outcome(outcome, *by);
                }
                Effect::Spend(usage) => self.spend(*usage),
                _ => {}
            }
        }
    }

    fn outcome(&self, name: &str, by: u64) {
        self.outcomes.add(by, &[KeyValue::new("outcome", name.to_owned())]);
    }

    fn spend(&self, usage: Usage) {
        for (kind, tokens) in [
            ("input", usage.input_tokens),
            ("output", usage.output_tokens),
            ("cache_read", usage.cache_read_tokens),
            ("cache_write", usage.cache_write_tokens),
        ] {
            self.tokens.add(tokens, &[KeyValue::new("type", kind)]);
        }
        self.cost.add(usage.cost_micros as f64 / 1e6, &[]);
        self.unpriced.add(usage.unpriced_requests.into(), &[]);
    }

    pub fn left_queue(&self, item: &Item, job: &Job, now: Time) {
        let role = [KeyValue::new("role", job.role.name())];
        self.queue_wait.record(now.since(job.queued_at).as_secs_f64(), &role);
        let queued_at = UNIX_EPOCH + Duration::from_millis(job.queued_at.0);
        trace::span_since(queued_at, "queue", &trace::parent(&item.request.traceparent), role);
    }
}

type Readings = anyhow::Result<Vec<(u64, Option<KeyValue>)>>;

/// Gauges are read when they are exported, on the exporter's thread, so they cost nothing otherwise.
pub(super) fn watch_gauges(engine: &Arc<Engine>) {
    LazyLock::force(&METRICS);
    let meter = global::meter("gantry");
    let gauge = |name: &'static str, read: fn(&Engine) -> BoxFuture<'_, Readings>| {
        let (engine, runtime) = (Arc::downgrade(engine), tokio::runtime::Handle::current());
        let builder = meter.u64_observable_gauge(name).with_callback(move |gauge| {
            let Some(engine) = Weak::upgrade(&engine).filter(|engine| !engine.stop.is_cancelled()) else {
                return;
            };
            for (value, label) in runtime.block_on(read(&engine)).unwrap_or_default() {
                gauge.observe(value, label.as_slice());
            }
        });
        builder.build();
    };
    gauge("gantry.queue.depth", |engine| {
        async { Ok(vec![(engine.store.queued_jobs().await?, None)]) }.boxed()
    });
    gauge("gantry.slots.busy", |engine| {
        async { Ok(vec![(engine.store.leased_jobs().await?, None)]) }.boxed()
    });
    gauge("gantry.slots.capacity", |engine| capacity(engine).boxed());
    gauge("gantry.items", |engine| items(engine).boxed());
    gauge("gantry.forge.quota.remaining", |engine| {
        let lowest = engine
            .forges
            .enrolled()
            .iter()
            .filter_map(|forge| forge.code.quota())
            .map(|quota| quota.remaining)
            .min();
        async move { Ok(Vec::from_iter(lowest.map(|remaining| (remaining, None)))) }.boxed()
    });
}

async fn capacity(engine: &Engine) -> Readings {
    let workers = engine.store.live_workers(engine.settings.lease.0).await?;
    Ok(vec![(workers.iter().map(|worker| u64::from(worker.slots)).sum(), None)])
}

async fn items(engine: &Engine) -> Readings {
    let mut readings = Vec::new();
    for &state in State::ALL {
        readings.push((engine.store.items_in(state).await?, Some(KeyValue::new("state", state.name()))));
    }
    Ok(readings)
}
