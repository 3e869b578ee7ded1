//! The request log, the log of changes, and the diagnosis that is made from them. None of these
//! ever holds the text of a prompt or a reply.

pub mod code;
mod diagnose;
mod log;
mod record;
mod request_sample;

pub use diagnose::{
    Diagnosis, DiagnosisQuery, Distribution, Evidence, Group, Recovery, Role, diagnose,
};
pub use log::{CHANGES, Log, REQUESTS};
pub use record::{Change, Outcome, PrefixCache, Record, Timings};
pub use request_sample::read_requests;
