//! The HTTP client that carries exports to the collector, and warns once when they start to fail.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use opentelemetry_http::{Bytes, HttpClient, HttpError, Request, Response};
use reqwest::Url;

const TIMEOUT: Duration = Duration::from_secs(5);

/// The OTLP crate has a client of its own, but that one hides why an export failed.
#[derive(Debug)]
pub struct CollectorClient {
    http: reqwest::blocking::Client,
    url: Url,
    last_export_failed: AtomicBool,
}

impl CollectorClient {
    pub fn new(url: Url) -> reqwest::Result<Self> {
        jitllm_convert::install_tls_provider();
        let mut builder = reqwest::blocking::Client::builder().timeout(TIMEOUT);
        if url.scheme() == "http" {
            // Such a collector is close by, and must be reachable on a host without certificates.
            builder = builder.tls_certs_only([]).no_proxy();
        }
        Ok(Self {
            http: builder.build()?,
            url,
            last_export_failed: AtomicBool::new(false),
        })
    }
}

#[async_trait::async_trait]
impl HttpClient for CollectorClient {
    /// This may block, because only the batch processor's own thread calls it.
    async fn send_bytes(&self, request: Request<Bytes>) -> Result<Response<Bytes>, HttpError> {
        let (head, body) = request.into_parts();
        let result = self
            .http
            .post(self.url.clone())
            .headers(head.headers)
            .body(body)
            .send()
            .and_then(|reply| reply.error_for_status());
        let already_warned = self
            .last_export_failed
            .swap(result.is_err(), Ordering::Relaxed);
        if let Err(error) = &result
            && !already_warned
        {
            tracing::warn!(
                "cannot send spans to {}: {}; they are dropped until -otlp answers",
                self.url,
                jitllm_convert::root_cause(error)
            );
        }
        result?;
        Ok(Response::new(Bytes::new()))
    }
}
