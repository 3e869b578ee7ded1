use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs};

/// Which hub to download from, and how patiently. It has no `Debug`, which would print the token.
#[derive(Clone)]
pub struct HubSettings {
    pub endpoint: String,
    pub token: Option<String>,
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
            stall_timeout: Duration::from_secs(30),
            retry_pause: Duration::from_secs(1),
        }
    }

    /// Reads `HF_ENDPOINT`, and `HF_TOKEN` or else the file that `hf auth login` writes.
    pub fn from_environment() -> Self {
        let token = variable("HF_TOKEN").or_else(|| fs::read_to_string(token_file()?).ok());
        Self {
            token: token.map(|token| token.trim().to_owned()).filter(|token| !token.is_empty()),
            ..Self::new(variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into()))
        }
    }
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn token_file() -> Option<PathBuf> {
    let under = |name, rest| variable(name).map(|folder| PathBuf::from(folder).join(rest));
    (variable("HF_TOKEN_PATH").map(PathBuf::from))
        .or_else(|| under("HF_HOME", "token"))
        .or_else(|| under("XDG_CACHE_HOME", "huggingface/token"))
        .or_else(|| under("HOME", ".cache/huggingface/token"))
}
