//! Reads a JSON body or a query field by field, so that every complaint names its field.

use std::collections::HashMap;
use std::fmt::Display;
use std::ops::RangeInclusive;
use std::time::Duration;

use axum::extract::{FromRequest, FromRequestParts, Query, Request};
use axum::http::{StatusCode, request::Parts};
use futures_util::StreamExt;
use serde_json::{Map, Value};

use crate::ApiError;
use crate::error::excerpt;

const MAX_BODY_BYTES: usize = 32 << 20;
/// Larger bodies are parsed one at a time on another thread, so that they neither pause streams nor add up in memory.
const INLINE_BODY_BYTES: usize = 64 << 10;
static LARGE_BODIES: tokio::sync::Semaphore = tokio::sync::Semaphore::const_new(1);
const BODY_DEADLINE: Duration = Duration::from_secs(60);

/// A JSON object whose fields are taken one by one. `null` counts as absent, and what is left is ignored.
pub struct Fields {
    values: Map<String, Value>,
    /// What leads to this object, such as `messages[2].`
    prefix: String,
}

/// Whatever the `Content-Type` says, since curl and many scripts send the wrong one.
impl<S: Sync> FromRequest<S> for Fields {
    type Rejection = ApiError;

    async fn from_request(request: Request, _: &S) -> Result<Self, ApiError> {
        let malformed = |why: &dyn Display| {
            ApiError::new(
                StatusCode::BAD_REQUEST,
                "invalid_json",
                format!("the body must be one JSON object: {why}"),
            )
        };
        let read = async {
            let (mut chunks, mut body) = (request.into_body().into_data_stream(), Vec::new());
            while let Some(chunk) = chunks.next().await {
                body.extend_from_slice(&chunk.map_err(|error| malformed(&error))?);
                if body.len() > MAX_BODY_BYTES {
                    let message = format!("the body is larger than {} MiB; send less", MAX_BODY_BYTES >> 20);
                    return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "body_too_large", message));
                }
            }
            Ok(body)
        };
        let late = |_| {
            let message =
                format!("the body did not arrive within {BODY_DEADLINE:?}; check its Content-Length");
            ApiError::new(StatusCode::REQUEST_TIMEOUT, "body_timeout", message)
        };
        let body = tokio::time::timeout(BODY_DEADLINE, read).await.map_err(late)??;
        let is_large = body.len() > INLINE_BODY_BYTES;
        let parse = move || serde_json::from_slice(body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&body));
        let values = if is_large {
            let turn = LARGE_BODIES.acquire().await;
            let parsed = tokio::task::spawn_blocking(move || (parse(), turn).0).await;
            parsed.map_err(|error| ApiError::engine(error.to_string()))?
        } else {
            parse()
        };
        Ok(Self { values: values.map_err(|error| malformed(&error))?, prefix: String::new() })
    }
}

impl Fields {
    /// `name` is the full path to `value`.
    pub fn of(name: &str, value: Value) -> Result<Self, ApiError> {
        match value {
            Value::Object(values) => Ok(Self { values, prefix: format!("{name}.") }),
            other => Err(expected(name, "an object", &other)),
        }
    }

    pub fn path(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    pub fn take(&mut self, name: &str) -> Option<Value> {
        self.values.shift_remove(name).filter(|value| !value.is_null())
    }

    pub fn get(&self, name: &str) -> Option<&Value> {
        self.values.get(name).filter(|value| !value.is_null())
    }

    pub fn rest(self) -> Map<String, Value> {
        self.values
    }

    /// For control calls, where a misspelt `dry_run` must not be taken for a real one.
    pub fn refuse_rest(self) -> Result<(), ApiError> {
        let unknown = self.values.keys().next().map(|name| self.path(&excerpt(name)));
        unknown.map_or(Ok(()), |name| Err(ApiError::unsupported(&name, "check its spelling")))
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

    pub fn number(&mut self, name: &str, range: RangeInclusive<f64>) -> Result<Option<f32>, ApiError> {
        let what = format!("a number from {} to {}", range.start(), range.end());
        self.read(name, &what, |value| {
            value.as_f64().filter(|number| range.contains(number)).map(|n| n as f32)
        })
    }

    pub fn integer(&mut self, name: &str, range: RangeInclusive<i128>) -> Result<Option<i128>, ApiError> {
        let what = match *range.end() {
            end if end > i32::MAX.into() => format!("an integer of at least {}", range.start()),
            end => format!("an integer from {} to {end}", range.start()),
        };
        self.read(name, &what, |value| integer(value).filter(|number| range.contains(number)))
    }

    pub fn object(&mut self, name: &str) -> Result<Option<Self>, ApiError> {
        self.take(name).map(|value| Self::of(&self.path(name), value)).transpose()
    }

    pub fn required_string(&mut self, name: &str, what: &str) -> Result<String, ApiError> {
        self.string(name)?.ok_or_else(|| self.missing(name, what))
    }

    /// An array of objects, which may be absent.
    pub fn objects(&mut self, name: &str) -> Result<Vec<Self>, ApiError> {
        self.take(name)
            .map_or(Ok(Vec::new()), |value| Self::each(&self.path(name), value, "an array of objects"))
    }

    /// `path` is that of `value`, and `what` says what it may be.
    pub fn each(path: &str, value: Value, what: &str) -> Result<Vec<Self>, ApiError> {
        match value {
            Value::Array(items) => {
                (0..).zip(items).map(|(index, item)| Self::of(&format!("{path}[{index}]"), item)).collect()
            }
            other => Err(expected(path, what, &other)),
        }
    }

    /// That of this object.
    pub fn own_path(&self) -> &str {
        self.prefix.trim_end_matches('.')
    }

    pub fn missing(&self, name: &str, what: &str) -> ApiError {
        ApiError::invalid(&self.path(name), format!("is missing; send {what}"))
    }
}

/// Some clients write every number as a float.
pub fn integer(value: &Value) -> Option<i128> {
    let whole = || value.as_f64().filter(|number| number.fract() == 0.0).map(|number| number as i128);
    value.as_number()?.as_i128().or_else(whole)
}

pub fn expected(name: &str, what: &str, found: &Value) -> ApiError {
    ApiError::invalid(name, format!("must be {what}, not {}", excerpt(&found.to_string())))
}

/// The query string.
pub struct Parameters(pub HashMap<String, String>);

impl<S: Sync> FromRequestParts<S> for Parameters {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, ApiError> {
        let refused = |error| ApiError::new(StatusCode::BAD_REQUEST, "invalid_query", format!("{error}"));
        Query::try_from_uri(&parts.uri).map(|Query(parameters)| Self(parameters)).map_err(refused)
    }
}
