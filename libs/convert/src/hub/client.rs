//! Makes requests to the hub, with its credentials, redirects and retries, and explains its
//! refusals.

use std::io::Read;
use std::thread;
use std::time::Duration;

use reqwest::blocking::Response;
use reqwest::header::{AUTHORIZATION, HeaderMap, HeaderValue, LOCATION, RANGE};
use reqwest::{Method, Url, redirect};

use super::retry_after;
use super::settings::HubSettings;
use crate::{Error, Progress};

const MAX_REDIRECTS: usize = 10;
/// A download is given up after this many retries in a row that bring no new bytes.
const MAX_RETRIES: u32 = 4;
/// Nor is a hub obeyed for ever when it says to come back later.
const MAX_WAITS: u32 = 20;
const LONGEST_WAIT: Duration = Duration::from_secs(3600);

pub(super) struct Client<'a> {
    http: reqwest::blocking::Client,
    endpoint: Url,
    authorization: Option<HeaderValue>,
    settings: &'a HubSettings,
    progress: &'a dyn Progress,
}

pub(super) struct Reply {
    pub response: Response,
    /// The last headers from the hub itself, before any redirect to its storage.
    pub hub_headers: HeaderMap,
}

pub(super) enum Failure {
    /// Worth another try. `made_progress` says that this one got further than any before it.
    Transient {
        cause: String,
        made_progress: bool,
    },
    /// The hub has said when to try again.
    Busy {
        cause: String,
        wait: Duration,
    },
    Final(Error),
}

impl Failure {
    pub fn transient(cause: impl Into<String>) -> Self {
        Self::Transient {
            cause: cause.into(),
            made_progress: false,
        }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Final(error)
    }
}

impl<'a> Client<'a> {
    pub fn new(
        name: &str,
        settings: &'a HubSettings,
        progress: &'a dyn Progress,
    ) -> Result<Self, Error> {
        let endpoint = Url::parse(&settings.endpoint)
            .ok()
            .filter(|url| ["http", "https"].contains(&url.scheme()));
        let endpoint = endpoint.ok_or_else(|| {
            Error::hub(
                name,
                "the hub's address is not an http or https URL",
                "correct HF_ENDPOINT",
            )
        })?;
        let bearer = settings
            .token
            .as_ref()
            .map(|token| HeaderValue::from_str(&format!("Bearer {token}")));
        let mut authorization = bearer
            .transpose()
            .map_err(|_| Error::hub(name, "the hub token is malformed", "correct HF_TOKEN"))?;
        if let Some(value) = &mut authorization {
            value.set_sensitive(true);
        }

        install_tls_provider();
        let mut builder = reqwest::blocking::Client::builder()
            .user_agent(concat!("jitllm/", env!("CARGO_PKG_VERSION")))
            .redirect(redirect::Policy::none())
            // The blocking client applies this to the headers and to each read, not to the whole
            // body.
            .timeout(settings.stall_timeout);
        if matches!(
            endpoint.host_str(),
            Some("127.0.0.1" | "[::1]" | "localhost")
        ) {
            builder = builder.no_proxy();
        }
        let http = builder.build().map_err(|e| {
            Error::hub(
                name,
                format!("cannot set up HTTPS: {}", root_cause(&e)),
                "install the system's CA certificates, or set SSL_CERT_FILE",
            )
        })?;
        Ok(Self {
            http,
            endpoint,
            authorization,
            settings,
            progress,
        })
    }

    /// The endpoint followed by `path`, escaped.
    pub fn url(&self, path: &str) -> Url {
        let mut url = self.endpoint.clone();
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.pop_if_empty().extend(path.split('/'));
        }
        url
    }

    pub fn with_retries<T>(
        &self,
        name: &str,
        mut attempt: impl FnMut() -> Result<T, Failure>,
    ) -> Result<T, Error> {
        let mut retries = 0;
        let mut waits = 0;
        loop {
            match attempt() {
                Ok(value) => return Ok(value),
                Err(Failure::Final(error)) => return Err(error),
                Err(Failure::Busy { cause, wait }) => {
                    let seconds = wait.as_secs_f64().ceil();
                    let cause = format!("{cause}, and asks for a wait of {seconds} s");
                    if waits == MAX_WAITS || wait > LONGEST_WAIT {
                        let fix =
                            "run this again later to resume, or set HF_TOKEN for a higher limit";
                        return Err(Error::hub(name, cause, fix));
                    }
                    self.progress.notice(&format!("{cause}; waiting"));
                    thread::sleep(wait.max(self.settings.retry_pause));
                    waits += 1;
                    continue;
                }
                Err(Failure::Transient {
                    made_progress: true,
                    ..
                }) => (retries, waits) = (0, 0),
                Err(Failure::Transient { cause, .. }) if retries == MAX_RETRIES => {
                    let cause = format!(
                        "cannot download it from {}: {cause}",
                        self.endpoint.origin().ascii_serialization()
                    );
                    return Err(Error::hub(
                        name,
                        cause,
                        "check the network, HTTPS_PROXY and HF_ENDPOINT, then run this again to \
                         resume",
                    ));
                }
                Err(Failure::Transient { .. }) => {}
            }
            thread::sleep(self.settings.retry_pause * (1 << retries));
            retries += 1;
        }
    }

    /// Asks for the bytes from `start` on.
    pub fn get(&self, name: &str, url: Url, start: u64) -> Result<Reply, Failure> {
        self.send(Method::GET, name, url, start)
    }

    pub fn head(&self, name: &str, url: Url) -> Result<Reply, Failure> {
        self.send(Method::HEAD, name, url, 0)
    }

    /// Redirects are followed here, so that the token goes only to the hub.
    fn send(&self, method: Method, name: &str, mut url: Url, start: u64) -> Result<Reply, Failure> {
        let mut hub_headers = HeaderMap::new();
        for _ in 0..=MAX_REDIRECTS {
            let at_hub = url.origin() == self.endpoint.origin();
            let mut request = self.http.request(method.clone(), url.clone());
            if let Some(authorization) = self.authorization.as_ref().filter(|_| at_hub) {
                request = request.header(AUTHORIZATION, authorization);
            }
            if start > 0 {
                request = request.header(RANGE, format!("bytes={start}-"));
            }
            let response = request
                .send()
                .map_err(|e| Failure::transient(root_cause(&e.without_url())))?;
            if at_hub {
                hub_headers = response.headers().clone();
            }
            let next = header(response.headers(), LOCATION.as_str())
                .and_then(|location| url.join(location).ok());
            match (response.status().as_u16(), next) {
                (200..300, _) => {
                    return Ok(Reply {
                        response,
                        hub_headers,
                    });
                }
                // The hub's redirect already has the size and the checksum, and a storage URL may
                // be signed for GET only.
                (300..400, Some(next))
                    if method == Method::HEAD && next.origin() != url.origin() =>
                {
                    return Ok(Reply {
                        response,
                        hub_headers,
                    });
                }
                (416, _) if start > 0 => {
                    return Ok(Reply {
                        response,
                        hub_headers,
                    });
                }
                (300..400, Some(next))
                    if next.scheme() == "https" || next.scheme() == url.scheme() =>
                {
                    url = next
                }
                _ => return Err(self.explain(name, response)),
            }
        }
        Err(Error::hub(
            name,
            "the hub redirects in a loop",
            "check HF_ENDPOINT and the proxy",
        )
        .into())
    }

    fn explain(&self, name: &str, response: Response) -> Failure {
        let status = response.status();
        let reset = retry_after::reset_in(response.headers()).filter(|_| status == 429);
        let wait = retry_after::wait_in(response.headers()).or(reset);
        let said = hub_message(response)
            .map(|message| format!(" ({message:?})"))
            .unwrap_or_default();
        let cause = format!("the hub answered {status}{said}");
        let fix = match (status.as_u16(), self.authorization.is_some()) {
            (408 | 429 | 500.., _) => {
                return match wait {
                    Some(wait) => Failure::Busy { cause, wait },
                    None => Failure::transient(cause),
                };
            }
            (401, false) => {
                "check the spelling; if the repository is private or gated, set HF_TOKEN"
            }
            (401, true) => "check the spelling, and that HF_TOKEN is valid",
            (403, _) => {
                "if the repository is gated, accept its terms on its page and set HF_TOKEN to a \
                 token that may read it"
            }
            (404, _) => "check the spelling; if the repository is private, set HF_TOKEN",
            _ => "check HF_ENDPOINT and the proxy",
        };
        Error::hub(name, cause, fix).into()
    }
}

fn hub_message(response: Response) -> Option<String> {
    let stated = header(response.headers(), "x-error-message").map(str::to_owned);
    let is_plain = header(response.headers(), "content-type")
        .is_some_and(|kind| kind.starts_with("text/plain"));
    let message = stated.or_else(|| {
        let mut body = String::new();
        response.take(1 << 16).read_to_string(&mut body).ok()?;
        let json = serde_json::from_str::<serde_json::Value>(&body).ok();
        json.and_then(|json| json["error"].as_str().map(str::to_owned))
            .or(is_plain.then_some(body))
    })?;
    Some(message.trim().chars().take(300).collect::<String>()).filter(|message| !message.is_empty())
}

pub(super) fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

/// The innermost error's message, because reqwest's own is only "error sending request".
pub fn root_cause(error: &dyn std::error::Error) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}

/// `reqwest` is built without a provider, so this must come before any client is made.
pub fn install_tls_provider() {
    // This fails only if a provider is already installed, which serves as well.
    #[allow(
        deprecated,
        reason = "ring lacks post-quantum key exchange, but is far quicker to build"
    )]
    let _ = rustls::crypto::ring::default_provider().install_default();
}
