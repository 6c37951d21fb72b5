//! OpenTelemetry, as a collector receives it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use axum::body::Bytes;
use axum::extract::State;
use opentelemetry_proto::tonic::collector::metrics::v1::ExportMetricsServiceRequest;
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::tonic::common::v1::any_value;
use opentelemetry_proto::tonic::metrics::v1::{Metric, metric::Data};
use opentelemetry_proto::tonic::trace::v1::Span;
use prost::Message;

use crate::fixture::*;

const TRACEPARENT: &str = "00-11111111111111111111111111111111-2222222222222222-01";

#[derive(Default)]
struct Received {
    spans: Vec<Span>,
    /// By the name that Prometheus gives them.
    metrics: BTreeMap<String, Metric>,
    bytes: Vec<u8>,
}

async fn collector() -> (String, Arc<Mutex<Received>>) {
    async fn receive(State(received): State<Arc<Mutex<Received>>>, uri: axum::http::Uri, body: Bytes) {
        let mut received = received.lock().unwrap();
        received.bytes.extend(&body);
        if uri.path() == "/v1/traces" {
            let batches = ExportTraceServiceRequest::decode(body).unwrap().resource_spans.into_iter();
            received.spans.extend(batches.flat_map(|batch| batch.scope_spans).flat_map(|scope| scope.spans));
        } else {
            let batches = ExportMetricsServiceRequest::decode(body).unwrap().resource_metrics.into_iter();
            received.metrics.extend(
                batches
                    .flat_map(|batch| batch.scope_metrics)
                    .flat_map(|scope| scope.metrics)
                    .map(|it| (prometheus_name(&it), it)),
            );
        }
    }
    let (listener, received) =
        (tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap(), Arc::<Mutex<Received>>::default());
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(
        axum::serve(listener, axum::Router::new().fallback(receive).with_state(received.clone()))
            .into_future(),
    );
    (url, received)
}

fn prometheus_name(metric: &Metric) -> String {
    let unit = if metric.unit == "s" { "_seconds" } else { "" };
    let kind = match metric.data {
        Some(Data::Sum(_)) => "_total",
        Some(Data::Histogram(_)) => "_bucket",
        _ => "",
    };
    format!("{}{unit}{kind}", metric.name.replace('.', "_"))
}

fn number(span: &Span, key: &str) -> i64 {
    let value = span
        .attributes
        .iter()
        .find(|attribute| attribute.key == key)
        .and_then(|attribute| attribute.value.clone()?.value);
    if let Some(any_value::Value::IntValue(number)) = value { number } else { 0 }
}

/// With threads, the collector takes the first coordinator's last export while the test waits for its exit.
#[tokio::test(flavor = "multi_thread")]
async fn one_trace_follows_an_item_across_processes_and_a_restart_and_the_dashboard_names_real_metrics() {
    let ((endpoint, received), redis, model) =
        (collector().await, Redis::start().await, hanging_model("echo private-code > made").await);
    let lane = json!({ "run": { "agent": { "model": "scripted" } }, "checks": { "made": "cat made" }, "review": { "reviewers": { "script": { "command": "true" } } } });
    let forge = TestForge::create(Kind::GitHub, repo(lane, &[]).path()).await;
    let site = site().model(&model).config(enrolled(&forge, json!({ "redis": { "url": redis.url() } })));
    let site = site
        .env("OTEL_EXPORTER_OTLP_ENDPOINT", endpoint)
        .env("OTEL_BSP_SCHEDULE_DELAY", 50)
        .env("OTEL_METRIC_EXPORT_INTERVAL", 200)
        .env("TRACEPARENT", TRACEPARENT);
    let (first, _worker) = (site.start(&["coordinator"]).await, site.start(&["worker"]).await);

    let item = site
        .gantry(&["run", "--repo", forge.name(), "--title", "private-ticket", "--detach", "--format", "json"])
        .await
        .exits(0)
        .json();
    model.wait_for(|_| true).await;
    drop(first);
    let _second = site.start(&["coordinator"]).await;
    model.release();
    site.items("wait", &item, &[]).await.exits(0);

    let wanted = BTreeSet::from([
        "submit",
        "queue",
        "turn",
        "chat scripted",
        "gate",
        "check",
        "review",
        "publish",
        "forge POST",
    ]);
    let named = |text: &str| {
        text.split(|c: char| !c.is_alphanumeric() && c != '_')
            .filter(|word| word.starts_with("gantry_"))
            .map(String::from)
            .collect::<BTreeSet<_>>()
    };
    let (dashboard, alerts) = (
        named(include_str!("../../deploy/otel/dashboard.json")),
        named(include_str!("../../deploy/otel/alerts.yaml")),
    );
    let complete = |received: &Received| {
        let has_parent = |span: &Span| {
            span.name == "submit" || received.spans.iter().any(|parent| parent.span_id == span.parent_span_id)
        };
        wanted.is_subset(&received.spans.iter().map(|span| span.name.as_str()).collect())
            && received.spans.iter().all(has_parent)
            && (&dashboard | &alerts) == received.metrics.keys().cloned().collect()
    };
    eventually("every span and metric", async || complete(&received.lock().unwrap()).then_some(())).await;

    let received = received.lock().unwrap();
    assert!(received.spans.iter().all(|span| span.trace_id == [0x11; 16]));
    assert_eq!(received.spans.iter().find(|span| span.name == "submit").unwrap().parent_span_id, [0x22; 8]);
    let total = |key| received.spans.iter().map(|span| number(span, key)).sum::<i64>() as u64;
    let input = model::INPUT_TOKENS + model::CACHE_READ_TOKENS + model::CACHE_WRITE_TOKENS;
    assert_eq!(
        (total("gen_ai.usage.input_tokens"), total("gen_ai.usage.output_tokens")),
        (2 * input, 2 * model::OUTPUT_TOKENS)
    );
    let Some(Data::Sum(outcomes)) = &received.metrics["gantry_outcomes_total"].data else { panic!() };
    assert_eq!(
        outcomes.data_points.len(),
        7,
        "a rate misses the first event of a series that does not start at zero"
    );
    for private in ["private-ticket", "private-code", model::KEY, forge.token()] {
        assert_lacks(String::from_utf8_lossy(&received.bytes), private);
    }
}

#[tokio::test]
async fn a_collector_that_never_answers_holds_nothing_up() {
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    for protocol in ["http/protobuf", "grpc"] {
        let site =
            site().env("OTEL_EXPORTER_OTLP_ENDPOINT", format!("http://{}", silent.local_addr().unwrap()));
        let site = site
            .env("OTEL_EXPORTER_OTLP_PROTOCOL", protocol)
            .env("OTEL_EXPORTER_OTLP_TIMEOUT", 600_000)
            .env("OTEL_BSP_SCHEDULE_DELAY", 1);
        site.run(&repo(command("touch made"), &[]), &[]).await.exits(0);
    }
}
