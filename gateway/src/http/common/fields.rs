//! Reads a JSON body or a query field by field, so that every complaint names its field.

use std::collections::HashMap;
use std::ops::RangeInclusive;

use axum::extract::{FromRequest, FromRequestParts, Query, Request};
use axum::http::header;
use axum::http::request::Parts;
use serde_json::{Map, Value};

use super::surrogates::replace_lone_surrogates;
use crate::error::{ApiError, ErrorCode, excerpt};
use crate::request::Arrival;
use crate::task::blocking;

/// Larger bodies are parsed on another thread, so that they pause no stream.
const INLINE_BODY_BYTES: usize = 64 << 10;

/// The fields of this JSON object are taken one by one. `null` counts as absent, and what is left
/// is ignored.
pub struct Fields {
    values: Map<String, Value>,
    /// The path to the object, such as `messages[2].`
    prefix: String,
}

/// The `Content-Type` is ignored, since curl and many scripts send the wrong one.
impl<S: Sync> FromRequest<S> for Fields {
    type Rejection = ApiError;

    async fn from_request(request: Request, _: &S) -> Result<Self, ApiError> {
        // A middleware has taken this header away if it could inflate the body.
        let encoding = request.headers().get(header::CONTENT_ENCODING).cloned();
        let arrival = request.extensions().get::<Arrival>();
        let memory = arrival.and_then(|arrival| arrival.body_memory.clone());
        // A middleware has read it already, within the limits.
        let body = axum::body::to_bytes(request.into_body(), usize::MAX)
            .await
            .map_err(ApiError::invalid_json)?;
        let is_large = body.len() > INLINE_BODY_BYTES;
        let parse = move || {
            // A client that leaves does not stop this work.
            let _memory = memory;
            let mut json = Vec::from(body);
            replace_lone_surrogates(&mut json);
            let json = json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&json);
            serde_json::from_slice(json).map_err(|why| match encoding {
                Some(name) if name != "identity" => ApiError::invalid_json(format!(
                    "{why}; of Content-Encodings only gzip, deflate and zstd are read, not {name:?}"
                )),
                _ => ApiError::invalid_json(why),
            })
        };
        Ok(Self {
            values: if is_large {
                blocking(parse).await?
            } else {
                parse()?
            },
            prefix: String::new(),
        })
    }
}

#[cfg(test)]
thread_local! {
    /// A test compares the fields that a parser asks for with those of its schema.
    pub static FIELDS_READ: std::cell::RefCell<Vec<String>> = Default::default();
}

impl Fields {
    #[cfg(test)]
    pub fn of_body(values: Map<String, Value>) -> Self {
        Self {
            values,
            prefix: String::new(),
        }
    }

    /// `name` is the full path to `value`.
    pub fn of(name: &str, value: Value) -> Result<Self, ApiError> {
        match value {
            Value::Object(values) => Ok(Self {
                values,
                prefix: format!("{name}."),
            }),
            other => Err(expected(name, "an object", &other)),
        }
    }

    pub fn path(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    pub fn take(&mut self, name: &str) -> Option<Value> {
        #[cfg(test)]
        FIELDS_READ.with_borrow_mut(|read| read.push(self.path(name)));
        self.values
            .shift_remove(name)
            .filter(|value| !value.is_null())
    }

    pub fn get(&self, name: &str) -> Option<&Value> {
        self.values.get(name).filter(|value| !value.is_null())
    }

    /// Lets one API's spelling be read by another's parser.
    pub fn put(&mut self, name: &str, value: Value) {
        self.values.insert(name.into(), value);
    }

    pub fn rest(self) -> Map<String, Value> {
        self.values
    }

    /// Control calls use this, since a misspelt `dry_run` must not be taken for a real change.
    pub fn refuse_rest(self) -> Result<(), ApiError> {
        let Some(name) = self.values.keys().next() else {
            return Ok(());
        };
        let path = self.path(&excerpt(name));
        Err(ApiError::unsupported(&path, "check its spelling"))
    }

    fn read<T>(
        &mut self,
        name: &str,
        what: &str,
        read: impl Fn(&Value) -> Option<T>,
    ) -> Result<Option<T>, ApiError> {
        self.take(name)
            .map(|value| read(&value).ok_or_else(|| expected(&self.path(name), what, &value)))
            .transpose()
    }

    pub fn string(&mut self, name: &str) -> Result<Option<String>, ApiError> {
        self.read(name, "a string", |value| value.as_str().map(str::to_owned))
    }

    pub fn flag(&mut self, name: &str) -> Result<Option<bool>, ApiError> {
        self.read(name, "true or false", Value::as_bool)
    }

    pub fn number(
        &mut self,
        name: &str,
        range: RangeInclusive<f64>,
    ) -> Result<Option<f32>, ApiError> {
        let what = format!("a number from {} to {}", range.start(), range.end());
        self.read(name, &what, |value| {
            value
                .as_f64()
                .filter(|number| range.contains(number))
                .map(|n| n as f32)
        })
    }

    pub fn integer(
        &mut self,
        name: &str,
        range: RangeInclusive<i128>,
    ) -> Result<Option<i128>, ApiError> {
        let what = match *range.end() {
            end if end > i32::MAX.into() => format!("an integer of at least {}", range.start()),
            end => format!("an integer from {} to {end}", range.start()),
        };
        self.read(name, &what, |value| {
            integer(value).filter(|number| range.contains(number))
        })
    }

    pub fn object(&mut self, name: &str) -> Result<Option<Self>, ApiError> {
        self.take(name)
            .map(|value| Self::of(&self.path(name), value))
            .transpose()
    }

    pub fn required_string(&mut self, name: &str, what: &str) -> Result<String, ApiError> {
        self.string(name)?.ok_or_else(|| self.missing(name, what))
    }

    /// Takes an array of objects, which may be absent.
    pub fn objects(&mut self, name: &str) -> Result<Vec<Self>, ApiError> {
        self.take(name).map_or(Ok(Vec::new()), |value| {
            Self::each(&self.path(name), value, "an array of objects")
        })
    }

    /// `path` is that of `value`, and `what` says what it may be.
    pub fn each(path: &str, value: Value, what: &str) -> Result<Vec<Self>, ApiError> {
        match value {
            Value::Array(items) => (0..)
                .zip(items)
                .map(|(index, item)| Self::of(&format!("{path}[{index}]"), item))
                .collect(),
            other => Err(expected(path, what, &other)),
        }
    }

    pub fn own_path(&self) -> &str {
        self.prefix.trim_end_matches('.')
    }

    pub fn missing(&self, name: &str, what: &str) -> ApiError {
        ApiError::invalid(&self.path(name), format!("is missing; send {what}"))
    }
}

/// Some clients write every number as a float.
pub fn integer(value: &Value) -> Option<i128> {
    let whole = || {
        value
            .as_f64()
            .filter(|number| number.fract() == 0.0)
            .map(|number| number as i128)
    };
    value.as_number()?.as_i128().or_else(whole)
}

pub fn expected(name: &str, what: &str, found: &Value) -> ApiError {
    ApiError::invalid(
        name,
        format!("must be {what}, not {}", excerpt(&found.to_string())),
    )
}

pub struct QueryParams(pub HashMap<String, String>);

impl<S: Sync> FromRequestParts<S> for QueryParams {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, ApiError> {
        let refused = |error| ApiError::new(ErrorCode::InvalidQuery, format!("{error}"));
        Query::try_from_uri(&parts.uri)
            .map(|Query(parameters)| Self(parameters))
            .map_err(refused)
    }
}
