//! Fetches a request's images from the hosts that are allowed, within its limits of bytes and time.

use std::sync::OnceLock;
use std::time::{Duration, Instant};

use jitllm_image::{Error, MAX_FILE_BYTES};
use reqwest::{Client, Response, Url, header, redirect};
use tokio::runtime::Handle;
use tokio::task::JoinSet;

use crate::access::image_hosts::ImageHosts;
use crate::error::{ApiError, excerpt};
use crate::memory::account::Account;
use crate::memory::charge::Charge;
use crate::memory::ledger::Purpose;

const MAX_REDIRECTS: usize = 5;
/// For all of a request's URLs together, as is the time.
const MAX_BYTES: usize = 64 << 20;
const TIME_LIMIT: Duration = Duration::from_secs(20);

type Fetched = (Vec<u8>, Charge);

/// Each request has its own.
pub struct Fetcher {
    hosts: ImageHosts,
    /// The runtime of large requests has no sockets.
    runtime: Handle,
    account: Account,
    began: Instant,
    fetched_bytes: usize,
}

impl Fetcher {
    pub fn new(hosts: ImageHosts, runtime: Handle, account: Account) -> Self {
        Self {
            hosts,
            runtime,
            account,
            began: Instant::now(),
            fetched_bytes: 0,
        }
    }

    pub(super) async fn fetch(&mut self, path: String, url: String) -> Result<Fetched, ApiError> {
        let refuse = |why: String| ApiError::invalid(&path, why);
        let too_much = || {
            refuse(format!(
                "takes the request's fetched images beyond {} MiB; send fewer, or smaller ones",
                MAX_BYTES >> 20
            ))
        };
        if self.fetched_bytes > MAX_BYTES {
            return Err(too_much());
        }
        // The set ends its task when this future is dropped.
        let mut task = JoinSet::new();
        let memory = Charge::new(&self.account, Purpose::Work);
        let download = download(self.hosts.clone(), path.clone(), url, memory);
        task.spawn_on(download, &self.runtime);
        let rest = TIME_LIMIT.saturating_sub(jitllm_clock::awake_since(self.began));
        let ended = jitllm_clock::timeout(rest, task.join_next()).await;
        let ended = ended.map_err(|_| {
            refuse(format!(
                "was not fetched within the {TIME_LIMIT:?} that a request's URLs have; send it inline"
            ))
        })?;
        let failed = || ApiError::engine("fetching an image failed; see the server's log");
        let fetched = ended.and_then(Result::ok).ok_or_else(failed)??;
        self.fetched_bytes += fetched.0.len();
        match self.fetched_bytes > MAX_BYTES {
            true => Err(too_much()),
            false => Ok(fetched),
        }
    }
}

fn client() -> reqwest::Result<&'static Client> {
    static CLIENT: OnceLock<Client> = OnceLock::new();
    if let Some(client) = CLIENT.get() {
        return Ok(client);
    }
    // This fails only if a provider is already installed, which serves as well.
    #[allow(deprecated, reason = "it is the provider that the hub's client has")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let client = Client::builder()
        .user_agent(concat!("jitllm/", env!("CARGO_PKG_VERSION")))
        .redirect(redirect::Policy::none())
        .build()?;
    Ok(CLIENT.get_or_init(|| client))
}

/// reqwest's own message is only "error sending request".
fn unfetched(error: reqwest::Error) -> String {
    let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |one| one.source());
    let cause = causes.last().map(ToString::to_string).unwrap_or_default();
    format!("could not be fetched ({cause}); check the URL, or send the image inline")
}

/// Follows redirects itself, to check each one's host before it connects.
async fn request(hosts: &ImageHosts, url: &str) -> Result<Response, String> {
    let mut next = Url::parse(url);
    for redirects in 0..=MAX_REDIRECTS {
        let verb = if redirects == 0 {
            "names"
        } else {
            "redirects to"
        };
        let url = next
            .ok()
            .filter(|url| matches!(url.scheme(), "http" | "https"));
        let url = url.ok_or(format!(
            "{verb} no HTTP URL; send one, or the image as data:image/png;base64,DATA"
        ))?;
        if !hosts.allows(&url) {
            let host = excerpt(url.host_str().unwrap_or_default());
            let port = url
                .port()
                .map(|port| format!(":{port}"))
                .unwrap_or_default();
            return Err(format!(
                "{verb} the host {host}{port}, which -allow-image-host does not; send the image \
                 inline, or permit that host"
            ));
        }
        let sent = client().map_err(unfetched)?.get(url.clone()).send();
        let response = sent.await.map_err(unfetched)?;
        let status = response.status();
        match response.headers().get(header::LOCATION) {
            _ if status.is_success() => return Ok(response),
            Some(target) if status.is_redirection() => {
                next = url.join(&String::from_utf8_lossy(target.as_bytes()));
            }
            _ => return Err(format!("could not be fetched ({status}); check the URL")),
        }
    }
    Err(format!(
        "redirects more than {MAX_REDIRECTS} times; send the last URL"
    ))
}

async fn download(
    hosts: ImageHosts,
    path: String,
    url: String,
    mut memory: Charge,
) -> Result<Fetched, ApiError> {
    let refuse = |why: String| ApiError::invalid(&path, why);
    let check = |len: usize| match len > MAX_FILE_BYTES {
        true => Err(refuse(Error::TooManyBytes.to_string())),
        false => Ok(()),
    };
    let mut response = request(&hosts, &url).await.map_err(refuse)?;
    check(response.content_length().unwrap_or(0) as usize)?;
    let mut bytes = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(unfetched).map_err(refuse)? {
        check(bytes.len() + chunk.len())?;
        memory.grow_to(bytes.len() + chunk.len()).await?;
        bytes.extend_from_slice(&chunk);
    }
    Ok((bytes, memory))
}
