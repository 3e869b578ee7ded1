//! Every route fails with an [`ApiError`], whose message names the cause and the fix.

use std::fmt;

use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use jitllm_journal::code;
use serde::Serialize;
use serde_json::{Value, json};
use utoipa::ToSchema;

const EXCERPT_CHARS: usize = 200;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ErrorCode {
    Cancelled,
    ContextLengthExceeded,
    InvalidJson,
    InvalidQuery,
    InvalidSchema,
    InvalidSetting,
    InvalidValue,
    ModelDisabled,
    NoChatTemplate,
    UnsupportedParameter,
    InvalidApiKey,
    ForeignHost,
    ForeignOrigin,
    ModelNotFound,
    RequestNotFound,
    UnknownRoute,
    WrongMethod,
    BodyTimeout,
    ClientStalled,
    HeadersTimeout,
    UpgradeFailed,
    Upgrading,
    BodyTooLarge,
    KeyLimit,
    TokenLimit,
    QueueFull,
    QueueTimeout,
    EngineFailure,
    BodiesFull,
    CrashLoop,
    Draining,
    NoDevice,
    NoMemory,
    NoModel,
    TooManyConnections,
}

impl ErrorCode {
    fn status_and_name(self) -> (StatusCode, &'static str) {
        match self {
            // Clients retry most other statuses, and the request would come straight back.
            Self::Cancelled => (StatusCode::BAD_REQUEST, "cancelled"),
            Self::ContextLengthExceeded => (StatusCode::BAD_REQUEST, code::CONTEXT_LENGTH_EXCEEDED),
            Self::InvalidJson => (StatusCode::BAD_REQUEST, "invalid_json"),
            Self::InvalidQuery => (StatusCode::BAD_REQUEST, "invalid_query"),
            Self::InvalidSchema => (StatusCode::BAD_REQUEST, "invalid_schema"),
            Self::InvalidSetting => (StatusCode::BAD_REQUEST, "invalid_setting"),
            Self::InvalidValue => (StatusCode::BAD_REQUEST, "invalid_value"),
            Self::ModelDisabled => (StatusCode::BAD_REQUEST, "model_disabled"),
            Self::NoChatTemplate => (StatusCode::BAD_REQUEST, "no_chat_template"),
            Self::UnsupportedParameter => (StatusCode::BAD_REQUEST, "unsupported_parameter"),
            Self::InvalidApiKey => (StatusCode::UNAUTHORIZED, "invalid_api_key"),
            Self::ForeignHost => (StatusCode::FORBIDDEN, "foreign_host"),
            Self::ForeignOrigin => (StatusCode::FORBIDDEN, "foreign_origin"),
            Self::ModelNotFound => (StatusCode::NOT_FOUND, "model_not_found"),
            Self::RequestNotFound => (StatusCode::NOT_FOUND, "request_not_found"),
            Self::UnknownRoute => (StatusCode::NOT_FOUND, "unknown_route"),
            Self::WrongMethod => (StatusCode::METHOD_NOT_ALLOWED, "wrong_method"),
            Self::BodyTimeout => (StatusCode::REQUEST_TIMEOUT, "body_timeout"),
            Self::ClientStalled => (StatusCode::REQUEST_TIMEOUT, "client_stalled"),
            Self::HeadersTimeout => (StatusCode::REQUEST_TIMEOUT, "headers_timeout"),
            Self::UpgradeFailed => (StatusCode::CONFLICT, "upgrade_failed"),
            Self::Upgrading => (StatusCode::CONFLICT, "upgrading"),
            Self::BodyTooLarge => (StatusCode::PAYLOAD_TOO_LARGE, "body_too_large"),
            Self::KeyLimit => (StatusCode::TOO_MANY_REQUESTS, "key_limit"),
            Self::TokenLimit => (StatusCode::TOO_MANY_REQUESTS, "token_limit"),
            Self::QueueFull => (StatusCode::TOO_MANY_REQUESTS, code::QUEUE_FULL),
            Self::QueueTimeout => (StatusCode::TOO_MANY_REQUESTS, code::QUEUE_TIMEOUT),
            Self::EngineFailure => (StatusCode::INTERNAL_SERVER_ERROR, "engine_failure"),
            Self::BodiesFull => (StatusCode::SERVICE_UNAVAILABLE, "bodies_full"),
            Self::CrashLoop => (StatusCode::SERVICE_UNAVAILABLE, "crash_loop"),
            Self::Draining => (StatusCode::SERVICE_UNAVAILABLE, code::DRAINING),
            Self::NoDevice => (StatusCode::SERVICE_UNAVAILABLE, "no_device"),
            Self::NoMemory => (StatusCode::SERVICE_UNAVAILABLE, "no_memory"),
            Self::NoModel => (StatusCode::SERVICE_UNAVAILABLE, "no_model"),
            Self::TooManyConnections => (StatusCode::SERVICE_UNAVAILABLE, "too_many_connections"),
        }
    }

    pub fn status(self) -> StatusCode {
        self.status_and_name().0
    }

    pub fn name(self) -> &'static str {
        self.status_and_name().1
    }
}

#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct ApiError {
    code: ErrorCode,
    message: String,
    param: Option<String>,
    retry_seconds: Option<u64>,
    /// The SDKs would retry its status, and be refused again.
    is_final: bool,
    /// The tokens of a prompt that is too long, and the most that it may have.
    overflow: Option<(usize, usize)>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Error)]
pub struct ErrorBody {
    #[schema(inline)]
    pub error: ErrorDetail,
}

#[derive(Serialize, ToSchema)]
pub struct ErrorDetail {
    /// The cause and the fix.
    message: String,
    r#type: &'static str,
    param: Option<String>,
    code: &'static str,
}

impl ApiError {
    pub(crate) fn new(code: ErrorCode, message: impl Into<String>) -> Self {
        Self {
            code,
            message: message.into(),
            param: None,
            retry_seconds: None,
            is_final: false,
            overflow: None,
        }
    }

    /// Refuses a field. The message continues a sentence that starts with the field's name.
    pub(crate) fn invalid(param: &str, message: impl fmt::Display) -> Self {
        Self::new(ErrorCode::InvalidValue, format!("`{param}` {message}")).with_param(param)
    }

    pub(crate) fn unsupported(param: &str, fix: &str) -> Self {
        let message = format!("is not supported; {fix}");
        Self::invalid(param, message).with_code(ErrorCode::UnsupportedParameter)
    }

    /// Refuses a JSON schema that no grammar can enforce.
    pub(crate) fn invalid_schema(param: &str, why: impl fmt::Display) -> Self {
        let message = format!("has a schema that cannot be enforced: {why}; simplify it");
        Self::invalid(param, message).with_code(ErrorCode::InvalidSchema)
    }

    pub(crate) fn invalid_json(why: impl fmt::Display) -> Self {
        let message = format!("the body must be one JSON object: {why}");
        Self::new(ErrorCode::InvalidJson, message)
    }

    pub(crate) fn invalid_setting(message: impl Into<String>) -> Self {
        Self::new(ErrorCode::InvalidSetting, message)
    }

    pub(crate) fn engine(message: impl Into<String>) -> Self {
        Self::new(ErrorCode::EngineFailure, message)
    }

    pub(crate) fn no_memory(message: impl Into<String>) -> Self {
        Self::new(ErrorCode::NoMemory, message)
    }

    pub(crate) fn no_device(message: impl Into<String>) -> Self {
        Self::new(ErrorCode::NoDevice, message)
    }

    pub(crate) fn draining() -> Self {
        let message = "the server is shutting down; retry when it is back";
        Self::new(ErrorCode::Draining, message)
    }

    pub fn code(&self) -> ErrorCode {
        self.code
    }

    #[cfg(test)]
    pub(crate) fn param(&self) -> Option<&str> {
        self.param.as_deref()
    }

    pub fn is_too_long(&self) -> bool {
        self.code == ErrorCode::ContextLengthExceeded
    }

    fn with_code(self, code: ErrorCode) -> Self {
        Self { code, ..self }
    }

    pub(crate) fn with_param(self, param: &str) -> Self {
        Self {
            param: Some(param.to_owned()),
            ..self
        }
    }

    pub(crate) fn with_overflow(self, tokens: usize, most: usize) -> Self {
        Self {
            overflow: Some((tokens, most)),
            ..self
        }
    }

    pub(crate) fn retry_after(self, seconds: u64) -> Self {
        Self {
            retry_seconds: Some(seconds),
            ..self
        }
    }

    pub(crate) fn never_retry(self) -> Self {
        Self {
            is_final: true,
            ..self
        }
    }

    pub(crate) fn prefixed(self, prefix: &str) -> Self {
        Self {
            message: format!("{prefix}: {}", self.message),
            ..self
        }
    }

    /// Says which item of a field's list the error is about.
    pub(crate) fn about_item(self, field: &str, index: usize) -> Self {
        let whole = format!("`{field}`");
        let item = format!("`{field}[{index}]`");
        Self {
            message: self.message.replacen(&whole, &item, 1),
            ..self
        }
    }

    pub(crate) fn for_model(self, id: &str) -> Self {
        self.prefixed(&format!("model {id}"))
    }

    /// Blames the setting that was being tried, since the server itself is working.
    pub(crate) fn into_invalid_setting(self) -> Self {
        self.with_code(ErrorCode::InvalidSetting)
    }

    pub(crate) fn openai_body(&self) -> Value {
        let kind = match self.code.status() {
            StatusCode::UNAUTHORIZED => "authentication_error",
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        let error = ErrorDetail {
            message: self.message.clone(),
            r#type: kind,
            param: self.param.clone(),
            code: self.code.name(),
        };
        json!(ErrorBody { error })
    }

    pub(crate) fn anthropic_body(&self) -> Value {
        let kind = match self.code.status().as_u16() {
            401 => "authentication_error",
            403 => "permission_error",
            404 => "not_found_error",
            413 => "request_too_large",
            429 => "rate_limit_error",
            503 => "overloaded_error",
            500.. => "api_error",
            _ => "invalid_request_error",
        };
        // Agents look for these words, and shorten a conversation by these numbers.
        let prefix = match self.overflow {
            Some((tokens, most)) => {
                format!("prompt is too long: {tokens} tokens > {most} maximum; ")
            }
            None => String::new(),
        };
        let error = json!({
            "type": kind,
            "message": format!("{prefix}{}", self.message),
            "param": self.param,
            "code": self.code.name(),
        });
        json!({"type": "error", "error": error})
    }

    pub(crate) fn ollama_body(&self) -> Value {
        json!({"error": self.message})
    }

    /// Writes a whole HTTP response, for a connection that is closed before it has a request.
    pub(crate) fn raw_response(&self) -> String {
        let status = self.code.status();
        let body = self.openai_body().to_string();
        let len = body.len();
        let retry = match self.retry_seconds {
            Some(seconds) => format!("retry-after: {seconds}\r\n"),
            None => String::new(),
        };
        format!(
            "HTTP/1.1 {status}\r\ncontent-type: application/json\r\ncontent-length: {len}\r\n\
             {retry}connection: close\r\n\r\n{body}"
        )
    }
}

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
        let status = self.code.status();
        let retry = self
            .retry_seconds
            .map(|seconds| [(header::RETRY_AFTER, seconds.to_string())]);
        let challenge =
            (status == StatusCode::UNAUTHORIZED).then_some([(header::WWW_AUTHENTICATE, "Bearer")]);
        let no_retry = self.is_final.then_some([("x-should-retry", "false")]);
        let body = Json(self.openai_body());
        // The extension lets a middleware log the error, and rewrite it for other APIs' clients.
        (status, retry, no_retry, challenge, Extension(self), body).into_response()
    }
}

/// Returns the start of a client's text, short enough to quote in a message.
pub fn excerpt(text: &str) -> String {
    match text.char_indices().nth(EXCERPT_CHARS) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.to_owned(),
    }
}
