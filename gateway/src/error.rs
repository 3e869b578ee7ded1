//! The error table. A message names the cause and the fix.

use std::fmt;

use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use serde_json::{Value, json};

#[derive(Clone, Debug)]
pub struct ApiError {
    status: StatusCode,
    code: &'static str,
    message: String,
    param: Option<String>,
    retry_seconds: Option<u64>,
}

impl ApiError {
    pub(crate) fn new(status: StatusCode, code: &'static str, message: impl Into<String>) -> Self {
        Self {
            status,
            code,
            message: message.into(),
            param: None,
            retry_seconds: None,
        }
    }

    /// A field that will not run as asked. The message continues a sentence that starts with its name.
    pub(crate) fn invalid(param: &str, message: impl fmt::Display) -> Self {
        Self::new(
            StatusCode::BAD_REQUEST,
            "invalid_value",
            format!("`{param}` {message}"),
        )
        .about(param)
    }

    pub(crate) fn unsupported(param: &str, fix: &str) -> Self {
        Self {
            code: "unsupported_parameter",
            ..Self::invalid(param, format!("is not supported; {fix}"))
        }
    }

    pub(crate) fn busy(code: &'static str, message: String, retry_seconds: u64) -> Self {
        Self {
            retry_seconds: Some(retry_seconds),
            ..Self::new(StatusCode::TOO_MANY_REQUESTS, code, message)
        }
    }

    pub(crate) fn unavailable(code: &'static str, message: String, retry_seconds: u64) -> Self {
        Self {
            status: StatusCode::SERVICE_UNAVAILABLE,
            ..Self::busy(code, message, retry_seconds)
        }
    }

    pub(crate) fn engine(message: impl Into<String>) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, "engine_failure", message)
    }

    pub(crate) fn no_memory(message: impl Into<String>) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "no_memory", message)
    }

    pub(crate) fn no_device(message: impl Into<String>) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "no_device", message)
    }

    pub(crate) fn draining() -> Self {
        Self::new(
            StatusCode::SERVICE_UNAVAILABLE,
            "draining",
            "the server is shutting down; retry when it is back",
        )
    }

    pub(crate) fn code(&self) -> &'static str {
        self.code
    }

    pub(crate) fn is_the_servers(&self) -> bool {
        self.status.is_server_error()
    }

    pub fn is_too_long(&self) -> bool {
        self.code == "context_length_exceeded"
    }

    pub(crate) fn about(self, param: &str) -> Self {
        Self {
            param: Some(param.to_owned()),
            ..self
        }
    }

    pub(crate) fn prefixed(self, prefix: &str) -> Self {
        Self {
            message: format!("{prefix}: {}", self.message),
            ..self
        }
    }

    pub(crate) fn concerning(self, id: &str) -> Self {
        self.prefixed(&format!("model {id}"))
    }

    /// For a setting that was only being tried, where the fault is the setting's and not the server's.
    pub(crate) fn into_refusal(self) -> Self {
        Self {
            status: StatusCode::BAD_REQUEST,
            code: "invalid_setting",
            ..self
        }
    }

    pub(crate) fn anthropic_body(&self) -> Value {
        let kind = match self.status.as_u16() {
            401 => "authentication_error",
            403 => "permission_error",
            404 => "not_found_error",
            413 => "request_too_large",
            429 => "rate_limit_error",
            503 => "overloaded_error",
            500.. => "api_error",
            _ => "invalid_request_error",
        };
        // Agents look for these words before they shorten a conversation.
        let lead = if self.is_too_long() {
            "prompt is too long: "
        } else {
            ""
        };
        let error = json!({"type": kind, "message": format!("{lead}{}", self.message), "param": self.param, "code": self.code});
        json!({"type": "error", "error": error})
    }

    /// For a connection that has no request to answer, and is then closed.
    pub(crate) fn raw_response(&self) -> String {
        let body = self.body().to_string();
        let retry = self
            .retry_seconds
            .map(|seconds| format!("retry-after: {seconds}\r\n"));
        let status = self.status;
        let len = body.len();
        let retry = retry.unwrap_or_default();
        format!(
            "HTTP/1.1 {status}\r\ncontent-type: application/json\r\ncontent-length: {len}\r\n{retry}connection: close\r\n\r\n{body}"
        )
    }

    pub(crate) fn body(&self) -> Value {
        let kind = match self.status {
            StatusCode::UNAUTHORIZED => "authentication_error",
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        json!({"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}})
    }
}

impl fmt::Display for ApiError {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for ApiError {}

impl From<tonic::Status> for ApiError {
    fn from(status: tonic::Status) -> Self {
        match status.code() {
            tonic::Code::ResourceExhausted => Self::no_memory(status.message()),
            tonic::Code::OutOfRange => Self::no_device(status.message()),
            _ => Self::engine(status.message()),
        }
    }
}

impl From<jitllm_container::Error> for ApiError {
    fn from(error: jitllm_container::Error) -> Self {
        Self::engine(error.to_string())
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let retry = self
            .retry_seconds
            .map(|seconds| [(header::RETRY_AFTER, seconds.to_string())]);
        let challenge = (self.status == StatusCode::UNAUTHORIZED)
            .then_some([(header::WWW_AUTHENTICATE, "Bearer")]);
        let body = Json(self.body());
        (self.status, retry, challenge, Extension(self), body).into_response()
    }
}

pub(crate) fn unenforceable(field: &str, why: &str) -> ApiError {
    ApiError {
        code: "invalid_schema",
        ..ApiError::invalid(
            field,
            format!("has a schema that cannot be enforced: {why}; simplify it"),
        )
    }
}

/// The start of a client's text, short enough to quote in a message.
pub(crate) fn excerpt(text: &str) -> String {
    text.char_indices().nth(200).map_or_else(
        || text.to_owned(),
        |(end, _)| format!("{}...", &text[..end]),
    )
}

/// Runs work that reads files or computes for long, away from the threads that serve streams.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, ApiError> + Send + 'static,
) -> Result<T, ApiError> {
    tokio::task::spawn_blocking(work)
        .await
        .map_err(|error| ApiError::engine(error.to_string()))?
}
