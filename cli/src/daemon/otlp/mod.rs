//! Exports a trace of each request to the collector of `-otlp`, as OTLP over HTTP in JSON.

mod collector;
mod spans;

use std::time::Duration;

use jitllm_gateway::Sink;
use opentelemetry::trace::TracerProvider;
use opentelemetry_otlp::{Protocol, RetryPolicy, SpanExporter, WithExportConfig, WithHttpConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::trace::{
    BatchConfigBuilder, BatchSpanProcessor, Sampler, SdkTracerProvider,
};
use reqwest::Url;

use collector::CollectorClient;

const SERVICE_NAME: &str = "jitllm";
/// While the collector is slow, the spans of requests beyond this many are dropped.
const MAX_QUEUED_REQUESTS: usize = 2048;
const BATCH_INTERVAL: Duration = Duration::from_millis(200);

/// Parses the value of `-otlp`, which may or may not end in `/v1/traces`.
pub fn endpoint(text: &str) -> Result<Url, String> {
    let base = text.trim_end_matches('/').trim_end_matches("/v1/traces");
    let url = Url::parse(&format!("{base}/v1/traces"))
        .ok()
        .filter(|url| ["http", "https"].contains(&url.scheme()));
    url.ok_or_else(|| "write a URL such as http://127.0.0.1:4318".into())
}

/// Queues spans and sends them from a thread of its own, so that no request waits for the
/// collector.
pub struct TraceExporter(SdkTracerProvider);

impl TraceExporter {
    /// The OTLP crate adds the headers in `OTEL_EXPORTER_OTLP_HEADERS` to each export.
    pub fn start(url: Url) -> anyhow::Result<Self> {
        let exporter = SpanExporter::builder()
            .with_http()
            .with_protocol(Protocol::HttpJson)
            .with_endpoint(url.as_str())
            .with_http_client(CollectorClient::new(url)?)
            // A batch that fails is dropped, so that newer spans do not queue up behind it.
            .with_retry_policy(RetryPolicy::disabled())
            .build()?;
        let batching = BatchConfigBuilder::default()
            .with_max_queue_size(MAX_QUEUED_REQUESTS * spans::MAX_SPANS_PER_REQUEST)
            .with_scheduled_delay(BATCH_INTERVAL)
            .build();
        let processor = BatchSpanProcessor::builder(exporter)
            .with_batch_config(batching)
            .build();
        let resource = Resource::builder_empty()
            .with_service_name(SERVICE_NAME)
            .build();
        let provider = SdkTracerProvider::builder()
            .with_span_processor(processor)
            .with_sampler(Sampler::ParentBased(Box::new(Sampler::AlwaysOn)))
            .with_resource(resource)
            .build();
        Ok(Self(provider))
    }

    /// Returns the callback to which the gateway hands each request that has ended.
    pub fn sink(&self) -> Sink {
        let tracer = self.0.tracer(SERVICE_NAME);
        Box::new(move |record, traceparent| spans::emit(&tracer, record, traceparent))
    }

    /// Sends the spans that are still queued, and waits up to five seconds for that.
    pub fn shut_down(self) {
        // The process is exiting, and the client warns of any export that fails.
        let _ = self.0.shutdown();
    }
}
