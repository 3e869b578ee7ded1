//! Reads the hub's address, token and cache from the variables that Hugging Face's clients use.

use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs};

/// Which hub to download from, and how patiently. It has no `Debug`, which would print the token.
#[derive(Clone)]
pub struct HubSettings {
    pub endpoint: String,
    pub token: Option<String>,
    /// The folder in which Hugging Face's clients keep their downloads.
    pub cache: Option<PathBuf>,
    /// Use only that cache, and never the network.
    pub offline: bool,
    /// How long the hub may send nothing. A whole transfer has no deadline.
    pub stall_timeout: Duration,
    /// The pause before the first retry. Each further one doubles it.
    pub retry_pause: Duration,
}

impl HubSettings {
    /// Anonymous access to `endpoint`.
    pub fn new(endpoint: impl Into<String>) -> Self {
        Self {
            endpoint: endpoint.into(),
            token: None,
            cache: None,
            offline: false,
            stall_timeout: Duration::from_secs(30),
            retry_pause: Duration::from_secs(1),
        }
    }

    /// Reads `HF_ENDPOINT`, `HF_HUB_CACHE`, `HF_HUB_OFFLINE`, and `HF_TOKEN` or else the file that
    /// `hf auth login` writes.
    pub fn from_environment() -> Self {
        let token = variable("HF_TOKEN").or_else(|| fs::read_to_string(token_file()?).ok());
        Self {
            token: token
                // An env file that no shell reads leaves its quotes in.
                .map(|token| token.trim().trim_matches(['"', '\'']).to_owned())
                .filter(|token| !token.is_empty()),
            cache: ["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"]
                .into_iter()
                .find_map(variable)
                .map(PathBuf::from)
                .or_else(|| Some(home()?.join("hub"))),
            offline: variable("HF_HUB_OFFLINE").is_some_and(|value| {
                ["1", "true", "yes", "on"].contains(&value.to_lowercase().as_str())
            }),
            ..Self::new(variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into()))
        }
    }
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn home() -> Option<PathBuf> {
    let under = |name, rest| variable(name).map(|folder| PathBuf::from(folder).join(rest));
    under("HF_HOME", "")
        .or_else(|| under("XDG_CACHE_HOME", "huggingface"))
        .or_else(|| under("HOME", ".cache/huggingface"))
}

fn token_file() -> Option<PathBuf> {
    variable("HF_TOKEN_PATH")
        .map(PathBuf::from)
        .or_else(|| Some(home()?.join("token")))
}
