//! Every request passes through `arrival`, `auth` and `body`, in that order, before its route.
//! A compressed body is inflated as `body` reads it, so the limits apply to what comes out.

pub mod arrival;
pub mod auth;
pub mod body;
