//! OTLP export, set up by the standard `OTEL_*` variables. It runs on threads of its own, behind a bounded
//! queue, so a dead collector slows nothing.

use std::time::Duration;

use opentelemetry::{KeyValue, global};
use opentelemetry_otlp::{MetricExporter, SpanExporter};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::metrics::SdkMeterProvider;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::SdkTracerProvider;

use crate::failure::{Exit, Result};

/// How long an exiting process waits for the collector to take the last of its data.
const LAST_FLUSH: Duration = Duration::from_secs(1);

/// Flushes when it is dropped.
#[derive(Default)]
pub struct Telemetry {
    flushes: Vec<Box<dyn FnOnce() + Send>>,
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// A signal is exported once it has an endpoint.
fn is_wanted(signal: &str) -> bool {
    let endpoint = variable(&format!("OTEL_EXPORTER_OTLP_{signal}_ENDPOINT"))
        .or_else(|| variable("OTEL_EXPORTER_OTLP_ENDPOINT"));
    let is = |name: &str, value: &str| variable(name).is_some_and(|set| set.eq_ignore_ascii_case(value));
    endpoint.is_some() && !is("OTEL_SDK_DISABLED", "true") && !is(&format!("OTEL_{signal}_EXPORTER"), "none")
}

impl Telemetry {
    pub fn start() -> Result<Self> {
        global::set_text_map_propagator(TraceContextPropagator::new());
        let mistake = |error| Exit::Invalid.because(format!("the OTEL_* variables are not usable: {error}"));
        let mut telemetry = Self::default();
        if !is_wanted("TRACES") && !is_wanted("METRICS") {
            return Ok(telemetry);
        }
        gantry_coordinator::crypto();
        let mut resource = Resource::builder().with_attributes([
            KeyValue::new("service.version", env!("CARGO_PKG_VERSION")),
            KeyValue::new("service.instance.id", uuid::Uuid::new_v4().to_string()),
        ]);
        if variable("OTEL_SERVICE_NAME").is_none()
            && !variable("OTEL_RESOURCE_ATTRIBUTES").is_some_and(|all| all.contains("service.name="))
        {
            resource = resource.with_service_name("gantry");
        }
        let resource = resource.build();
        if is_wanted("TRACES") {
            let exporter = SpanExporter::builder().build().map_err(mistake)?;
            let builder = SdkTracerProvider::builder().with_resource(resource.clone());
            let provider = builder.with_batch_exporter(exporter).build();
            global::set_tracer_provider(provider.clone());
            telemetry.flushes.push(Box::new(move || drop(provider.shutdown())));
        }
        if is_wanted("METRICS") {
            let exporter = MetricExporter::builder().build().map_err(mistake)?;
            let provider =
                SdkMeterProvider::builder().with_resource(resource).with_periodic_exporter(exporter).build();
            global::set_meter_provider(provider.clone());
            telemetry.flushes.push(Box::new(move || drop(provider.shutdown())));
        }
        Ok(telemetry)
    }
}

impl Drop for Telemetry {
    fn drop(&mut self) {
        let (flushing, flushed) = std::sync::mpsc::channel::<()>();
        for flush in self.flushes.drain(..) {
            let flushing = flushing.clone();
            std::thread::spawn(move || (flush(), flushing));
        }
        drop(flushing);
        let _ = flushed.recv_timeout(LAST_FLUSH);
    }
}
