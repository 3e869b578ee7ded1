//! The request log, change events, and the diagnosis made from them. No text of a prompt or a reply comes here.

mod diagnose;
mod files;
mod record;

pub use diagnose::{Diagnosis, Evidence, Group, Question, Recovery, Role, Sample, diagnose};
pub use files::{CHANGES, Log, REQUESTS, read_requests};
pub use record::{Change, Outcome, PrefixCache, Record, Timings};
