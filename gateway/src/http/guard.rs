//! Checks each request's host, origin and key, before its body is read.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};

use super::CONTROL;
use crate::{Access, ApiError, Arrival, Server};

/// The page holds no data, and asks for a key itself.
const OPEN_ROUTES: [&str; 4] = ["/healthz", "/health", "/metrics", "/ui"];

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

fn check_key(Access { keys, .. }: &Access, request: &mut Request) -> Result<(), ApiError> {
    let path = request.uri().path();
    let offered = offered_keys(request.headers());
    if OPEN_ROUTES.contains(&path) {
        return Ok(());
    } else if path.starts_with(CONTROL) {
        // Leave to use the models is none to change them.
        if keys.is_empty()
            && request.method() != Method::GET
            && request.headers().contains_key(header::ORIGIN)
        {
            let message = "a web page may not control the server; use `jitllm-cli`, send no Origin header, or set -admin-key";
            return Err(ApiError::new(
                StatusCode::FORBIDDEN,
                "foreign_origin",
                message,
            ));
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

pub async fn guard(
    State(server): State<Arc<Server>>,
    mut request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let directory = server.registry.directory();
    let [host, origin] =
        [header::HOST, header::ORIGIN].map(|name| request.headers().get(name).cloned());
    let [host_text, origin_text] = [&host, &origin].map(|value| {
        value
            .as_ref()
            .map(|value| String::from_utf8_lossy(value.as_bytes()).into_owned())
    });
    let access = &directory.setup.access;
    access
        .sites
        .check(host_text.as_deref(), origin_text.as_deref())?;
    let reader = origin.filter(|_| origin_text.is_some_and(|origin| access.sites.lists(&origin)));
    let mut response = match check_key(access, &mut request) {
        _ if reader.is_some() && request.method() == Method::OPTIONS => {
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
    if let Some(origin) = reader {
        headers.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
        headers.insert(
            header::ACCESS_CONTROL_EXPOSE_HEADERS,
            HeaderValue::from_static("x-request-id, retry-after"),
        );
        headers.insert(header::VARY, HeaderValue::from_static("origin"));
    }
    Ok(response)
}
