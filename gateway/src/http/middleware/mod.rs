//! Every request passes through `arrival`, `auth`, `rate_limit` and `body`, in that order, before
//! its route. A compressed body is inflated as `body` reads it, so the limits apply to what comes
//! out.

pub mod arrival;
pub mod auth;
pub mod body;
mod json_shape;
mod metered_reply;
pub mod rate_limit;
