//! API and admin keys. Only their digests are kept, and no message quotes one.

use std::sync::Arc;

use axum::http::StatusCode;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use crate::{ApiError, Request};

const LONGEST_LABEL: usize = 64;
const SETTINGS: [&str; 3] = ["label", "max-requests", "min-priority"];
const SYNTAX: &str =
    "write KEY [label=NAME] [max-requests=N] [min-priority=N], with no space in KEY";

#[derive(PartialEq)]
pub struct Key {
    digest: [u8; 32],
    pub label: String,
    pub most_requests: Option<usize>,
    least_priority: i32,
}

fn digest(secret: &[u8]) -> [u8; 32] {
    Sha256::digest(secret).into()
}

impl Key {
    /// Returns the secret in a line that [`Self::parse`] takes.
    pub fn secret(line: &str) -> &str {
        line.split_whitespace().next().unwrap_or_default()
    }

    pub fn parse(line: &str) -> Result<Self, String> {
        let secret = Self::secret(line);
        if secret.is_empty() || !secret.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(
                "the key is empty, or has characters that no header can carry; use printable ASCII"
                    .into(),
            );
        }
        // An unset shell variable leaves such a line, and its first word is easy to guess.
        if secret
            .split_once('=')
            .is_some_and(|(name, _)| SETTINGS.contains(&name))
        {
            return Err(format!("the key is missing before its settings; {SYNTAX}"));
        }
        let digest = digest(secret.as_bytes());
        let label = format!("key-{:02x}{:02x}{:02x}", digest[29], digest[30], digest[31]);
        let mut key = Self {
            digest,
            label,
            most_requests: None,
            least_priority: i32::MIN,
        };
        for word in line
            .split_whitespace()
            .skip(1)
            .take_while(|word| !word.starts_with('#'))
        {
            match word.split_once('=') {
                Some(("label", label)) => {
                    let is_plain = label
                        .chars()
                        .all(|letter| letter.is_alphanumeric() || "-_.@".contains(letter));
                    if !is_plain || !(1..=LONGEST_LABEL).contains(&label.len()) || label == secret {
                        return Err(format!(
                            "`label` must be up to {LONGEST_LABEL} letters, digits or -_.@, and not the key; change it"
                        ));
                    }
                    key.label = label.into();
                }
                Some(("max-requests", count)) => {
                    key.most_requests = Some(
                        count
                            .parse()
                            .ok()
                            .filter(|count| *count > 0)
                            .ok_or("`max-requests` is no count; write 1 or more")?,
                    );
                }
                Some(("min-priority", number)) => {
                    key.least_priority = number
                        .parse()
                        .map_err(|_| "`min-priority` is no integer; write one")?;
                }
                _ => return Err(format!("a word after the key is no setting; {SYNTAX}")),
            }
        }
        Ok(key)
    }

    pub(crate) fn owner(&self) -> u64 {
        u64::from_le_bytes(std::array::from_fn(|index| self.digest[index]))
    }

    pub(crate) fn limit_priority(&self, request: &mut Request) {
        let asked = request.priority;
        let least = self.least_priority;
        if asked < least {
            request.priority = least;
            // Zero is what a request gets that asks for nothing.
            request.warnings.extend((asked != 0).then(|| {
                format!("`priority` was {asked}, but this key allows none below {least}")
            }));
        }
    }
}

#[derive(Clone, Default, PartialEq)]
pub struct Keys {
    api: Vec<Arc<Key>>,
    admin: Vec<Arc<Key>>,
}

/// It takes as long whichever key matches, if any does.
fn find(keys: &[Arc<Key>], offered: &[&[u8]]) -> Option<Arc<Key>> {
    let pairs = offered
        .iter()
        .map(|secret| digest(secret))
        .flat_map(|digest| keys.iter().map(move |key| (key, digest)));
    pairs
        .fold(None, |found, (key, digest)| {
            if key.digest.ct_eq(&digest).into() {
                Some(key)
            } else {
                found
            }
        })
        .cloned()
}

fn refusal(message: &str) -> ApiError {
    ApiError::new(StatusCode::UNAUTHORIZED, "invalid_api_key", message)
}

impl Keys {
    pub fn new(api: Vec<Key>, admin: Vec<Key>) -> Result<Self, String> {
        for (index, key) in api.iter().enumerate() {
            if api[..index]
                .iter()
                .any(|other| other.digest == key.digest && other != key)
            {
                return Err(format!(
                    "the API key `{}` is given twice with different settings; remove one",
                    key.label
                ));
            }
        }
        let [api, admin] = [api, admin].map(|keys| keys.into_iter().map(Arc::new).collect());
        Ok(Self { api, admin })
    }

    pub fn is_empty(&self) -> bool {
        self.api.is_empty() && self.admin.is_empty()
    }

    /// An admin key may use the models too.
    pub(crate) fn admit_user(&self, offered: &[&[u8]]) -> Result<Option<Arc<Key>>, ApiError> {
        match find(&self.api, offered).or(find(&self.admin, offered)) {
            None if self.api.is_empty() => Ok(None),
            None if offered.is_empty() => Err(refusal(
                "an API key is needed; send `Authorization: Bearer KEY` or `x-api-key: KEY`",
            )),
            None => Err(refusal(
                "this API key is not known; send one that the server has from -api-key or -api-key-file",
            )),
            found => Ok(found),
        }
    }

    pub(crate) fn admit_operator(&self, offered: &[&[u8]]) -> Result<(), ApiError> {
        match find(&self.admin, offered) {
            None if self.is_empty() => Ok(()),
            None if self.admin.is_empty() => Err(refusal(
                "the control API needs an admin key, and this server has none; give it -admin-key or -admin-key-file",
            )),
            None => Err(refusal(
                "the control API needs the admin key; send it as a bearer token, or give `jitllm-cli` -admin-key",
            )),
            Some(_) => Ok(()),
        }
    }
}
