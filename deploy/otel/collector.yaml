# An OpenTelemetry Collector (the contrib build) for Gantry. Start Gantry with
#   OTEL_EXPORTER_OTLP_ENDPOINT=http://COLLECTOR:4318
# and have Prometheus scrape port 9464.
receivers:
  otlp:
    protocols:
      grpc: { endpoint: "0.0.0.0:4317" }
      http: { endpoint: "0.0.0.0:4318" }

processors:
  batch: {}

exporters:
  prometheus: { endpoint: "0.0.0.0:9464" }
  otlphttp: { endpoint: "${env:TRACE_STORE_URL}" }

service:
  pipelines:
    metrics: { receivers: [otlp], processors: [batch], exporters: [prometheus] }
    traces: { receivers: [otlp], processors: [batch], exporters: [otlphttp] }
