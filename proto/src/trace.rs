//! Spans that continue a trace from another process. They carry names and numbers, never a ticket's text.

use std::collections::HashMap;
use std::time::SystemTime;

use opentelemetry::trace::{Status, TraceContextExt, Tracer};
use opentelemetry::{Context, KeyValue, global};

/// The W3C header, and the gRPC metadata, that names a span.
pub const HEADER: &str = "traceparent";

/// The context that `traceparent` names. An empty or malformed one starts a new trace.
pub fn parent(traceparent: &str) -> Context {
    let carrier = HashMap::from([(HEADER.to_owned(), traceparent.to_owned())]);
    global::get_text_map_propagator(|propagator| propagator.extract_with_context(&Context::new(), &carrier))
}

/// Empty when nothing is traced.
pub fn traceparent(context: &Context) -> String {
    let mut carrier = HashMap::new();
    global::get_text_map_propagator(|propagator| propagator.inject_context(context, &mut carrier));
    carrier.remove(HEADER).unwrap_or_default()
}

/// A span that ends when the last copy of the returned context is dropped.
pub fn span(name: &str, parent: &Context, attributes: impl IntoIterator<Item = KeyValue>) -> Context {
    span_since(SystemTime::now(), name, parent, attributes)
}

pub fn span_since(
    start: SystemTime,
    name: &str,
    parent: &Context,
    attributes: impl IntoIterator<Item = KeyValue>,
) -> Context {
    let tracer = global::tracer("gantry");
    let builder = tracer.span_builder(name.to_owned()).with_start_time(start).with_attributes(attributes);
    Context::new().with_span(builder.start_with_context(&tracer, parent))
}

/// `kind` is one of a few fixed words, since a message could quote a ticket or a file.
pub fn mark_failed(context: &Context, kind: &'static str) {
    context.span().set_attribute(KeyValue::new("error.type", kind));
    context.span().set_status(Status::error(kind));
}
