//! The coordinator's metrics. Every label has a few fixed values.

use std::sync::{Arc, LazyLock, Weak};
use std::time::{Duration, UNIX_EPOCH};

use futures::FutureExt;
use futures::future::BoxFuture;
use gantry_proto::trace;
use opentelemetry::metrics::{Counter, Histogram};
use opentelemetry::{KeyValue, global};

use strum::VariantArray;

use crate::flow::{Effect, Item, Job, Outcome, State, Statistic, Usage};
use crate::forge::Forges;
use crate::ids::Time;
use crate::store::{self, Store};

pub struct Metrics {
    pub lease_expiries: Counter<u64>,
    queue_wait: Histogram<f64>,
    outcomes: Counter<u64>,
    gate_refusals: Counter<u64>,
    tokens: Counter<u64>,
    cost: Counter<f64>,
    unpriced: Counter<u64>,
}

pub static METRICS: LazyLock<Metrics> = LazyLock::new(|| {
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
    Outcome::VARIANTS.iter().for_each(|outcome| metrics.outcome(*outcome, 0));
    metrics.spend(Usage::default());
    metrics
});

impl Metrics {
    pub fn count(&self, committed: &[Effect]) {
        for effect in committed {
            match effect {
                Effect::Count(Statistic::GateRefusals, by) => self.gate_refusals.add(*by, &[]),
                Effect::Count(Statistic::Outcome(outcome), by) => self.outcome(*outcome, *by),
                Effect::Spend(usage) => self.spend(*usage),
                _ => {}
            }
        }
    }

    fn outcome(&self, outcome: Outcome, by: u64) {
        self.outcomes.add(by, &[KeyValue::new("outcome", outcome.to_string())]);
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

type Readings = Result<Vec<(u64, Option<KeyValue>)>, store::Error>;

/// Gauges are read when they are exported, on the exporter's thread, so they cost nothing otherwise.
pub struct Gauges {
    pub(crate) store: Arc<Store>,
    pub(crate) forges: Arc<Forges>,
    pub(crate) lease_term: Duration,
}

impl Gauges {
    /// They are exported for as long as `self` is kept.
    pub fn register(self: &Arc<Self>) {
        LazyLock::force(&METRICS);
        let meter = global::meter("gantry");
        let gauge = |name: &'static str, read: fn(&Self) -> BoxFuture<'_, Readings>| {
            let (gauges, runtime) = (Arc::downgrade(self), tokio::runtime::Handle::current());
            let builder = meter.u64_observable_gauge(name).with_callback(move |gauge| {
                match Weak::upgrade(&gauges).map(|gauges| runtime.block_on(read(&gauges))) {
                    Some(Ok(readings)) => {
                        readings.iter().for_each(|(value, label)| gauge.observe(*value, label.as_slice()))
                    }
                    Some(Err(error)) => store::log_throttled(name, &error),
                    None => {}
                }
            });
            builder.build();
        };
        gauge("gantry.queue.depth", |it| async { Ok(vec![(it.store.queued_jobs().await?, None)]) }.boxed());
        gauge("gantry.slots.busy", |it| async { Ok(vec![(it.store.leased_jobs().await?, None)]) }.boxed());
        gauge("gantry.slots.capacity", |it| it.capacity().boxed());
        gauge("gantry.items", |it| it.items().boxed());
        gauge("gantry.forge.quota.remaining", |it| {
            let lowest =
                it.forges.enrolled().iter().filter_map(|forge| Some(forge.code.quota()?.remaining)).min();
            async move { Ok(Vec::from_iter(lowest.map(|remaining| (remaining, None)))) }.boxed()
        });
    }

    async fn capacity(&self) -> Readings {
        let workers = self.store.live_workers(self.lease_term).await?;
        Ok(vec![(workers.iter().map(|worker| u64::from(worker.slots)).sum(), None)])
    }

    async fn items(&self) -> Readings {
        let mut readings = Vec::new();
        for &state in State::VARIANTS {
            readings
                .push((self.store.items_in(state).await?, Some(KeyValue::new("state", state.to_string()))));
        }
        Ok(readings)
    }
}
