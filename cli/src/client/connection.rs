//! The flags that every client verb has, and the calls made with them.

use std::time::Duration;

use anyhow::{anyhow, bail};
use clap::Args;
use reqwest::{Method, RequestBuilder, Response, Url};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::args::DEFAULT_ADDRESS;

const CALL_DEADLINE: Duration = Duration::from_secs(30);

#[derive(Args)]
pub struct Connection {
    /// The server: HOST:PORT or a URL
    #[arg(long, env = "JITLLM_ADDR", default_value = DEFAULT_ADDRESS, value_parser = base_url)]
    addr: Url,
    /// Sent as a bearer token
    #[arg(long, env = "JITLLM_API_KEY", hide_env_values = true)]
    api_key: Option<String>,
    /// Sent in its place on control calls
    #[arg(long, env = "JITLLM_ADMIN_KEY", hide_env_values = true)]
    admin_key: Option<String>,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

/// Also takes what an OpenAI client is given, which ends in `/v1`.
fn base_url(text: &str) -> Result<Url, String> {
    let text = match text {
        "" => DEFAULT_ADDRESS,
        text => text.trim_end_matches('/').trim_end_matches("/v1"),
    };
    let host = if text.starts_with(':') { "127.0.0.1" } else { "" };
    let scheme = if text.contains("://") { "" } else { "http://" };
    Url::parse(&format!("{scheme}{host}{text}/"))
        .map_err(|error| format!("{error}; write HOST:PORT or a URL"))
}

impl Connection {
    pub fn client(&self) -> anyhow::Result<reqwest::Client> {
        jitllm_convert::install_tls_provider();
        let mut builder = reqwest::Client::builder().connect_timeout(CALL_DEADLINE);
        if matches!(self.addr.host_str(), Some("127.0.0.1" | "[::1]" | "localhost" | "0.0.0.0")) {
            builder = builder.no_proxy();
        }
        if self.addr.scheme() == "http" {
            // A slim container may have no certificates, and plain HTTP needs none.
            builder = builder.tls_certs_only([]);
        }
        Ok(builder.build()?)
    }

    pub fn request(
        &self,
        client: &reqwest::Client,
        method: Method,
        path: &str,
    ) -> anyhow::Result<RequestBuilder> {
        let admin_key = self.admin_key.as_ref().filter(|_| path.starts_with("jitllm/"));
        let request = client.request(method, self.addr.join(path)?);
        Ok(admin_key.or(self.api_key.as_ref()).iter().fold(request, |request, key| request.bearer_auth(key)))
    }

    pub fn unreachable(&self, error: &reqwest::Error) -> anyhow::Error {
        let cause = jitllm_convert::root_cause(error);
        anyhow!("no answer from {}: {cause}; start `jitllmd serve`, or check -addr", self.addr)
    }

    pub async fn call<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &str,
        query: Option<(&str, &str)>,
    ) -> anyhow::Result<T> {
        self.send(self.request(&self.client()?, method, path)?.timeout(CALL_DEADLINE), query).await
    }

    /// A control call with several parameters.
    pub async fn ask<T: DeserializeOwned>(&self, name: &str, query: &[(&str, String)]) -> anyhow::Result<T> {
        let mut url = self.addr.join(&format!("jitllm/v1/{name}"))?;
        url.query_pairs_mut().extend_pairs(query);
        self.call(Method::GET, &format!("jitllm/v1/{name}?{}", url.query().unwrap_or_default()), None).await
    }

    /// A change takes as long as the loads and the requests that it waits for, which have deadlines of their own.
    pub async fn change<T: DeserializeOwned>(&self, name: &str, body: &Value) -> anyhow::Result<T> {
        let _waiting = crate::output::spinner("waiting for the server");
        self.send(self.request(&self.client()?, Method::POST, &format!("jitllm/v1/{name}"))?.json(body), None)
            .await
    }

    async fn send<T: DeserializeOwned>(
        &self,
        request: RequestBuilder,
        query: Option<(&str, &str)>,
    ) -> anyhow::Result<T> {
        let (client, request) = request.build_split();
        let mut request = request?;
        if let Some((name, value)) = query {
            request.url_mut().query_pairs_mut().append_pair(name, value);
        }
        let response = client.execute(request).await.map_err(|error| self.unreachable(&error))?;
        if !response.status().is_success() {
            bail!(explain(response).await);
        }
        let url = response.url().clone();
        response.json().await.map_err(|_| anyhow!("{url} did not answer as expected; check -addr"))
    }

    pub async fn control<T: DeserializeOwned>(
        &self,
        name: &str,
        query: Option<(&str, &str)>,
    ) -> anyhow::Result<T> {
        self.call(Method::GET, &format!("jitllm/v1/{name}"), query).await
    }
}

/// The server's own words for a refusal.
pub async fn explain(response: Response) -> String {
    let (status, url) = (response.status(), response.url().clone());
    let body: Value = response.json().await.unwrap_or_default();
    body["error"]["message"]
        .as_str()
        .map_or_else(|| format!("{url} answered {status}; check -addr"), str::to_owned)
}
