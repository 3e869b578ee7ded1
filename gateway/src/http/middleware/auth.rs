//! Checks each request's host, origin and key, before its body is read.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};

use super::rate_limit;
use crate::access::keys::Keys;
use crate::error::{ApiError, ErrorCode};
use crate::http::state::{AppState, CONTROL_PREFIX};
use crate::request::Arrival;

/// `/ui` holds no data, and asks for a key itself.
const OPEN_ROUTES: [&str; 5] = ["/", "/healthz", "/health", "/metrics", "/ui"];

fn offered_keys(headers: &HeaderMap) -> Vec<&[u8]> {
    let bearer = headers
        .get(header::AUTHORIZATION)
        .and_then(|value| value.as_bytes().split_at_checked(7));
    let bearer = bearer
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"bearer "))
        .map(|(_, key)| key);
    bearer
        .into_iter()
        .chain(headers.get("x-api-key").map(HeaderValue::as_bytes))
        .map(<[u8]>::trim_ascii)
        .collect()
}

fn check_key(keys: &Keys, request: &mut Request) -> Result<(), ApiError> {
    let path = request.uri().path();
    let offered = offered_keys(request.headers());
    if OPEN_ROUTES.contains(&path) {
        return Ok(());
    } else if path.starts_with(CONTROL_PREFIX) {
        // An origin that may use the models may not change them.
        if keys.is_empty()
            && request.method() != Method::GET
            && request.headers().contains_key(header::ORIGIN)
        {
            let message = "a web page may not control the server; use `jitllm-cli`, send no Origin \
                header, or set -admin-key";
            return Err(ApiError::new(ErrorCode::ForeignOrigin, message));
        }
        return keys.admit_operator(&offered);
    }
    let key = keys.admit_user(&offered)?;
    if let Some(arrival) = request.extensions_mut().get_mut::<Arrival>() {
        arrival
            .trace
            .note(|record, _| record.key = key.as_ref().map(|key| key.label.clone()));
        arrival.key = key;
    }
    Ok(())
}

fn preflight(headers: &HeaderMap) -> Response {
    let asked = headers
        .get(header::ACCESS_CONTROL_REQUEST_HEADERS)
        .map(|names| [(header::ACCESS_CONTROL_ALLOW_HEADERS, names.clone())]);
    let granted = [
        (header::ACCESS_CONTROL_ALLOW_METHODS, "GET, POST, DELETE"),
        (header::ACCESS_CONTROL_MAX_AGE, "600"),
    ];
    (StatusCode::NO_CONTENT, asked, granted, ()).into_response()
}

pub async fn check_access(
    State(app): State<Arc<AppState>>,
    mut request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let directory = app.registry.directory();
    let text = |value: &HeaderValue| String::from_utf8_lossy(value.as_bytes()).into_owned();
    let origin = request.headers().get(header::ORIGIN).cloned();
    let origin_text = origin.as_ref().map(text);
    let host_text = request.headers().get(header::HOST).map(text);
    let access = &directory.config.access;
    access
        .sites
        .check(host_text.as_deref(), origin_text.as_deref())?;
    let allowed_origin =
        origin.filter(|_| origin_text.is_some_and(|origin| access.sites.allows_origin(&origin)));
    let mut response = match check_key(&access.keys, &mut request) {
        _ if allowed_origin.is_some() && request.method() == Method::OPTIONS => {
            preflight(request.headers())
        }
        Ok(()) => next.run(request).await,
        Err(error) => error.into_response(),
    };
    let headers = response.headers_mut();
    headers.insert(
        header::X_CONTENT_TYPE_OPTIONS,
        HeaderValue::from_static("nosniff"),
    );
    if let Some(origin) = allowed_origin {
        headers.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
        let limits = rate_limit::HEADERS.join(", ");
        let exposed = format!("x-request-id, retry-after, x-should-retry, {limits}");
        if let Ok(exposed) = HeaderValue::try_from(exposed) {
            headers.insert(header::ACCESS_CONTROL_EXPOSE_HEADERS, exposed);
        }
        headers.insert(header::VARY, HeaderValue::from_static("origin"));
    }
    Ok(response)
}
