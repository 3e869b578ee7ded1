//! Every request passes through `arrival`, `auth` and `body`, in that order, before its route.

pub mod arrival;
pub mod auth;
pub mod body;
