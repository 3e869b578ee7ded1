//! A JSON object from a file, with errors that name the file and the key.

use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::{Error, input};

pub(crate) struct Json {
    pub path: PathBuf,
    pub fields: Map<String, Value>,
}

impl Json {
    pub fn read(path: &Path) -> Result<Self, Error> {
        Ok(Self {
            path: path.to_owned(),
            fields: parse_small(path, input::read_text(path)?.as_bytes())?,
        })
    }

    /// A missing file reads as an empty object.
    pub fn read_optional(path: &Path) -> Result<Self, Error> {
        if path.exists() {
            Self::read(path)
        } else {
            Ok(Self {
                path: path.to_owned(),
                fields: Map::new(),
            })
        }
    }

    /// Adds the `defaults`, which are a JSON object, and then each key that has an alias there.
    pub fn completed(
        path: &Path,
        stated: Map<String, Value>,
        defaults: &str,
        aliases: &[(&str, &str)],
    ) -> Self {
        let mut fields: Map<String, Value> = serde_json::from_str(defaults).unwrap_or_default();
        fields.extend(stated);
        for (key, alias) in aliases {
            if let Some(value) = fields.get(*alias).filter(|value| !value.is_null()) {
                fields.insert((*key).into(), value.clone());
            }
        }
        Self {
            path: path.to_owned(),
            fields,
        }
    }

    /// `null` reads as absent.
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>, Error> {
        let value = self.fields.get(key).unwrap_or(&Value::Null);
        serde::Deserialize::deserialize(value)
            .map_err(|e| Error::damaged(&self.path, format!("{key} is not understood: {e}")))
    }

    pub fn require<T: DeserializeOwned>(&self, key: &str) -> Result<T, Error> {
        self.get(key)?
            .ok_or_else(|| Error::damaged(&self.path, format!("{key} is missing")))
    }

    pub fn object(&self, key: &str) -> Result<Option<Self>, Error> {
        Ok(self.get(key)?.map(|fields| Self {
            path: self.path.clone(),
            fields,
        }))
    }
}

/// For files that become trees of values, each of which takes far more memory than its text.
pub(crate) fn parse_small<T: DeserializeOwned>(path: &Path, json: &[u8]) -> Result<T, Error> {
    if !jitllm_container::json::is_sparse(json, 60_000, 32) {
        return Err(Error::damaged(path, "its JSON has impossibly many values"));
    }
    parse(path, json)
}

pub(crate) fn parse<T: DeserializeOwned>(path: &Path, json: &[u8]) -> Result<T, Error> {
    serde_json::from_slice(json)
        .map_err(|e| Error::damaged(path, format!("its JSON is not valid: {e}")))
}
