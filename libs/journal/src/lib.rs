//! The request log, the log of changes, and the diagnosis that is made from them. None of these
//! ever holds the text of a prompt or a reply.

pub mod code;
mod diagnose;
mod folder;
mod log;
mod record;
mod request_sample;

pub use diagnose::{
    CAUSE_NAMES, CauseShare, Comparison, Diagnosis, Distribution, Evidence, Group, Onset, Recovery,
    Role, Scope, SlowWorker, compare_canary, diagnose,
};
pub use folder::{DiagnosisQuery, compare_in_folder, earlier, read_changes};
pub use log::{AppendError, CHANGES, Log, REQUESTS};
pub use record::{Change, Outcome, PrefixCache, Record, Timings};
pub use request_sample::{MAX_SAMPLE, Period, Sample, read_requests};
