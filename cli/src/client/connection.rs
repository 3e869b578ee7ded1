//! Every client verb has these flags, and makes its calls with them.

use std::ffi::OsString;
use std::time::Duration;

use anyhow::{anyhow, bail};
use clap::Args;
use reqwest::{Method, RequestBuilder, Response, Url};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::args::DEFAULT_ADDRESS;

const CALL_DEADLINE: Duration = Duration::from_secs(30);

#[derive(Args, Clone)]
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
    /// A file whose first key takes the place of -api-key
    #[arg(long, value_name = "FILE", env = "JITLLM_API_KEY_FILE")]
    api_key_file: Option<OsString>,
    /// The same for -admin-key
    #[arg(long, value_name = "FILE", env = "JITLLM_ADMIN_KEY_FILE")]
    admin_key_file: Option<OsString>,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

/// Also takes what an OpenAI client is given, which ends in `/v1`.
pub fn base_url(text: &str) -> Result<Url, String> {
    let text = match text {
        "" => DEFAULT_ADDRESS,
        text => text.trim_end_matches('/').trim_end_matches("/v1"),
    };
    let host = if text.starts_with(':') {
        "127.0.0.1"
    } else {
        ""
    };
    let scheme = if text.contains("://") { "" } else { "http://" };
    Url::parse(&format!("{scheme}{host}{text}/"))
        .map_err(|error| format!("{error}; write HOST:PORT or a URL"))
}

/// The server's own settings serve here too, since both read the same variables. An empty one is
/// unset.
fn secret(given: Option<&str>, file: Option<&OsString>) -> anyhow::Result<Option<String>> {
    let mut line = given.filter(|key| !key.is_empty()).map(str::to_owned);
    if line.is_none()
        && let Some(path) = file.filter(|path| !path.is_empty())
    {
        let lines = crate::key_file::lines(path.as_ref())
            .map_err(|why| anyhow!("{}: {why}", path.display()))?;
        line = lines.into_iter().next().map(|(_, line)| line);
    }
    Ok(line.map(|line| jitllm_api::key_secret(&line).to_owned()))
}

impl Connection {
    /// To another server, which gets none of this one's keys.
    pub fn to(addr: Url, api_key: Option<String>) -> Self {
        Self {
            addr,
            api_key,
            admin_key: None,
            api_key_file: None,
            admin_key_file: None,
            json: false,
        }
    }

    /// Without any password that the URL has.
    pub fn address(&self) -> String {
        self.addr.origin().ascii_serialization()
    }

    pub fn client(&self) -> anyhow::Result<reqwest::Client> {
        jitllm_convert::install_tls_provider();
        let mut builder = reqwest::Client::builder().connect_timeout(CALL_DEADLINE);
        if matches!(
            self.addr.host_str(),
            Some("127.0.0.1" | "[::1]" | "localhost" | "0.0.0.0")
        ) {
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
        let admin = (self.admin_key.as_deref(), self.admin_key_file.as_ref());
        let api = (
            self.api_key
                .as_deref()
                .and_then(|keys| keys.split(',').next()),
            self.api_key_file.as_ref(),
        );
        let choices = if path.starts_with("jitllm/") {
            [admin, api]
        } else {
            [api, admin]
        };
        let key = choices
            .into_iter()
            .find_map(|(given, file)| secret(given, file).transpose())
            .transpose()?;
        let request = client.request(method, self.addr.join(path)?);
        Ok(match key {
            Some(key) => request.bearer_auth(key),
            None => request,
        })
    }

    pub fn unreachable(&self, error: &reqwest::Error) -> anyhow::Error {
        let cause = jitllm_convert::root_cause(error);
        anyhow!(
            "no answer from {}: {cause}; start `jitllmd serve`, or check -addr",
            self.addr
        )
    }

    pub async fn call<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &str,
        query: Option<(&str, &str)>,
    ) -> anyhow::Result<T> {
        self.send(
            self.request(&self.client()?, method, path)?
                .timeout(CALL_DEADLINE),
            query,
        )
        .await
    }

    /// Calls an open route, where a key file that cannot be read must not matter.
    pub async fn without_key<T: DeserializeOwned>(
        &self,
        path: &str,
        query: Option<(&str, &str)>,
    ) -> anyhow::Result<T> {
        self.send(
            self.client()?
                .get(self.addr.join(path)?)
                .timeout(CALL_DEADLINE),
            query,
        )
        .await
    }

    /// Makes a control call with several parameters.
    pub async fn control_with_query<T: DeserializeOwned>(
        &self,
        name: &str,
        query: &[(&str, String)],
    ) -> anyhow::Result<T> {
        let mut url = self.addr.join(&format!("jitllm/v1/{name}"))?;
        url.query_pairs_mut().extend_pairs(query);
        self.call(
            Method::GET,
            &format!("jitllm/v1/{name}?{}", url.query().unwrap_or_default()),
            None,
        )
        .await
    }

    /// A change takes as long as the loads and the requests that it waits for, which have deadlines
    /// of their own.
    pub async fn change<T: DeserializeOwned>(
        &self,
        name: &str,
        body: &impl Serialize,
    ) -> anyhow::Result<T> {
        let _waiting = crate::output::spinner("waiting for the server");
        self.send(
            self.request(&self.client()?, Method::POST, &format!("jitllm/v1/{name}"))?
                .json(body),
            None,
        )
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
        let response = client
            .execute(request)
            .await
            .map_err(|error| self.unreachable(&error))?;
        if !response.status().is_success() {
            bail!(error_message(response).await);
        }
        let url = response.url().clone();
        response
            .json()
            .await
            .map_err(|_| anyhow!("{url} did not answer as expected; check -addr"))
    }

    pub async fn control<T: DeserializeOwned>(
        &self,
        name: &str,
        query: Option<(&str, &str)>,
    ) -> anyhow::Result<T> {
        self.call(Method::GET, &format!("jitllm/v1/{name}"), query)
            .await
    }
}

/// Returns the server's own words for a refusal.
pub async fn error_message(response: Response) -> String {
    read_error(response).await.0
}

/// Also returns the refusal's code.
pub async fn read_error(response: Response) -> (String, Value) {
    let status = response.status();
    let url = response.url().clone();
    let body: Value = response.json().await.unwrap_or_default();
    let message = body["error"]["message"].as_str().map_or_else(
        || format!("{url} answered {status}; check -addr"),
        str::to_owned,
    );
    (message, body["error"]["code"].clone())
}
