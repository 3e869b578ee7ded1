//! Checks API and admin keys. Only their digests are kept, and no message quotes one.

use std::collections::HashMap;
use std::sync::Arc;

use sha2::{Digest, Sha256};

use crate::error::{ApiError, ErrorCode};

const MAX_LABEL_BYTES: usize = 64;
const MAX_WEIGHT: f64 = 1e6;
const SETTINGS: [&str; 5] = [
    "label",
    "weight",
    "max-requests",
    "tokens-per-minute",
    "min-priority",
];
const SYNTAX: &str = "write KEY [label=NAME] [weight=N] [max-requests=N] [tokens-per-minute=N] \
    [min-priority=N], with no space in KEY";
/// A shell would remove these, but a key file, Docker's env file and a word processor do not.
const QUOTES: [char; 7] = ['"', '\'', '`', '“', '”', '‘', '’'];
/// People put these before a setting, where a space belongs.
const SEPARATORS: [char; 2] = [',', ';'];

#[derive(PartialEq)]
pub struct Key {
    digest: [u8; 32],
    /// It admits nobody, and serves only to explain a refusal.
    unquoted_digest: [u8; 32],
    has_stray_separator: bool,
    pub label: String,
    /// Busy keys share a model in proportion to this.
    pub(crate) weight: f64,
    pub max_requests: Option<usize>,
    pub(crate) tokens_per_minute: Option<u64>,
    pub(crate) min_priority: i32,
}

fn digest(secret: &[u8]) -> [u8; 32] {
    Sha256::digest(secret).into()
}

fn unquoted_digest(secret: &[u8]) -> [u8; 32] {
    digest(
        String::from_utf8_lossy(secret)
            .trim_matches(QUOTES)
            .as_bytes(),
    )
}

fn is_setting(word: &str) -> bool {
    word.split_once('=')
        .is_some_and(|(name, _)| SETTINGS.contains(&name))
}

impl Key {
    pub fn parse(line: &str) -> Result<Self, String> {
        Self::parse_words(line).map_err(|why| match line.trim_start().starts_with(QUOTES) {
            true => format!(
                "the key is in quotes, which count as part of it; remove them, and {SYNTAX}"
            ),
            false => why,
        })
    }

    fn parse_words(line: &str) -> Result<Self, String> {
        let secret = jitllm_api::key_secret(line);
        if secret.is_empty() || !secret.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(
                "the key is empty, or has characters that no header can carry; use printable ASCII"
                    .into(),
            );
        }
        // An unset shell variable leaves such a line, and its first word is easy to guess.
        if is_setting(secret) {
            return Err(format!("the key is missing before its settings; {SYNTAX}"));
        }
        let digest = digest(secret.as_bytes());
        let label = format!("key-{:02x}{:02x}{:02x}", digest[29], digest[30], digest[31]);
        let mut key = Self {
            digest,
            unquoted_digest: unquoted_digest(secret.as_bytes()),
            has_stray_separator: secret.ends_with(SEPARATORS)
                || secret.split(SEPARATORS).any(is_setting),
            label,
            weight: 1.0,
            max_requests: None,
            tokens_per_minute: None,
            min_priority: i32::MIN,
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
                    if !is_plain || !(1..=MAX_LABEL_BYTES).contains(&label.len()) || label == secret
                    {
                        return Err(format!(
                            "`label` must be up to {MAX_LABEL_BYTES} letters, digits or -_.@, and \
                             not the key; change it"
                        ));
                    }
                    key.label = label.into();
                }
                Some(("weight", number)) => {
                    let range = 1.0 / MAX_WEIGHT..=MAX_WEIGHT;
                    let weight = number.parse().ok().filter(|weight| range.contains(weight));
                    key.weight = weight.ok_or(
                        "`weight` is no number from 0.000001 to 1000000; write one, such as 2 or 0.5",
                    )?;
                }
                Some(("max-requests", count)) => {
                    let count = count.parse().ok().filter(|count| *count > 0);
                    key.max_requests =
                        Some(count.ok_or("`max-requests` is no count; write 1 or more")?);
                }
                Some(("tokens-per-minute", count)) => {
                    let count = count.parse().ok().filter(|count| *count > 0);
                    key.tokens_per_minute =
                        Some(count.ok_or("`tokens-per-minute` is no count; write 1 or more")?);
                }
                Some(("min-priority", number)) => {
                    key.min_priority = number
                        .parse()
                        .map_err(|_| "`min-priority` is no integer; write one")?;
                }
                _ => return Err(format!("a word after the key is no setting; {SYNTAX}")),
            }
        }
        Ok(key)
    }

    fn is_quoted(&self) -> bool {
        self.digest != self.unquoted_digest
    }

    /// Identifies the key to the prefix cache, which keeps each key's prompts apart.
    pub(crate) fn owner(&self) -> u64 {
        u64::from_le_bytes(std::array::from_fn(|index| self.digest[index]))
    }
}

/// Keys are looked up by digest, so the time that takes tells nothing about a key's own bytes.
#[derive(Default)]
struct KeyTable {
    by_digest: HashMap<[u8; 32], Arc<Key>>,
    by_unquoted_digest: HashMap<[u8; 32], Arc<Key>>,
}

impl PartialEq for KeyTable {
    fn eq(&self, other: &Self) -> bool {
        self.by_digest == other.by_digest
    }
}

impl KeyTable {
    /// Returns the key that this one takes the place of, if that had other settings.
    fn add(&mut self, key: Key) -> Option<Arc<Key>> {
        let key = Arc::new(key);
        self.by_unquoted_digest
            .insert(key.unquoted_digest, key.clone());
        let earlier = self.by_digest.insert(key.digest, key.clone());
        earlier.filter(|earlier| *earlier != key)
    }

    fn is_empty(&self) -> bool {
        self.by_digest.is_empty()
    }

    fn find(&self, offered: &[&[u8]]) -> Option<Arc<Key>> {
        let find = |secret: &&[u8]| self.by_digest.get(&digest(secret));
        offered.iter().rev().find_map(find).cloned()
    }

    fn find_without_quotes(&self, offered: &[&[u8]]) -> Option<&Arc<Key>> {
        let find = |secret: &&[u8]| self.by_unquoted_digest.get(&unquoted_digest(secret));
        offered.iter().rev().find_map(find)
    }
}

#[derive(Clone, Default, PartialEq)]
pub struct Keys {
    api: Arc<KeyTable>,
    admin: Arc<KeyTable>,
}

fn invalid_key(message: &str) -> ApiError {
    ApiError::new(ErrorCode::InvalidApiKey, message)
}

/// Refuses a key that is in none of `tables`, and says so if it differs from one only by quotes.
fn unknown_key(tables: &[&KeyTable], offered: &[&[u8]], otherwise: &str) -> ApiError {
    let mut near = tables
        .iter()
        .filter_map(|table| table.find_without_quotes(offered));
    invalid_key(match near.next_back() {
        Some(key) if key.is_quoted() => {
            "the server was given this key in quotes, which count as part of it; remove them there"
        }
        Some(_) => "this key was sent in quotes, which count as part of it; remove them",
        None => otherwise,
    })
}

impl Keys {
    pub fn new(api: Vec<Key>, admin: Vec<Key>) -> Result<Self, String> {
        let mut api_table = KeyTable::default();
        if let Some(key) = api.into_iter().find_map(|key| api_table.add(key)) {
            return Err(format!(
                "the API key `{}` is given twice with different settings; remove one",
                key.label
            ));
        }
        let mut admin_table = KeyTable::default();
        for key in admin {
            admin_table.add(key);
        }
        Ok(Self {
            api: Arc::new(api_table),
            admin: Arc::new(admin_table),
        })
    }

    /// Such a key is no error, since clients that send the punctuation too are let in.
    pub fn warn_of_punctuation(&self) {
        let keys = self
            .api
            .by_digest
            .values()
            .chain(self.admin.by_digest.values());
        for key in keys {
            let label = &key.label;
            if key.is_quoted() {
                tracing::warn!(
                    "the key `{label}` is in quotes, which count as part of it; remove them, \
                     unless clients send them too"
                );
            } else if key.has_stray_separator {
                tracing::warn!(
                    "the key `{label}` goes on past a comma or a semicolon, since only a space \
                     ends it; put a space there, unless clients send all of it"
                );
            }
        }
    }

    pub fn is_empty(&self) -> bool {
        self.api.is_empty() && self.admin.is_empty()
    }

    /// An admin key may use the models too.
    pub(crate) fn admit_user(&self, offered: &[&[u8]]) -> Result<Option<Arc<Key>>, ApiError> {
        match self.api.find(offered).or(self.admin.find(offered)) {
            None if self.api.is_empty() => Ok(None),
            None if offered.is_empty() => Err(invalid_key(
                "an API key is needed; send `Authorization: Bearer KEY` or `x-api-key: KEY`",
            )),
            None => Err(unknown_key(
                &[&self.api, &self.admin],
                offered,
                "this API key is not known; send one that the server has from -api-key or \
                 -api-key-file",
            )),
            found => Ok(found),
        }
    }

    pub(crate) fn admit_operator(&self, offered: &[&[u8]]) -> Result<(), ApiError> {
        match self.admin.find(offered) {
            None if self.is_empty() => Ok(()),
            None if self.admin.is_empty() => Err(invalid_key(
                "the control API needs an admin key, and this server has none; give it -admin-key \
                 or -admin-key-file",
            )),
            None => Err(unknown_key(
                &[&self.admin],
                offered,
                "the control API needs the admin key; send it as a bearer token, or give \
                 `jitllm-cli` -admin-key",
            )),
            Some(_) => Ok(()),
        }
    }
}
