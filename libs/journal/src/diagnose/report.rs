//! The result of a diagnosis, as the control API and `jitllm-cli diagnose -json` give it.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::groups::Group;
use super::scope::Scope;
use crate::record::Change;

/// The symptom and the cause when nothing has become worse.
pub const NONE: &str = "none";
/// The cause when one side of the split has too few requests to judge.
pub const TOO_FEW_REQUESTS: &str = "too_few_requests";

/// What a signal has to do with the slowdown.
#[derive(Clone, Copy, PartialEq, PartialOrd, Eq, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    Cause,
    Symptom,
    RuledOut,
}

/// One signal's value before and after the split.
#[derive(Serialize, Deserialize)]
pub struct Evidence {
    pub signal: String,
    pub before: Value,
    pub after: Value,
    pub role: Role,
}

/// How an earlier incident stands now.
#[derive(Serialize, Deserialize)]
pub struct Recovery {
    pub cause: String,
    pub began_at: Timestamp,
    pub signals: Vec<Recovered>,
}

/// One signal's value before, during and after an incident.
#[derive(Serialize, Deserialize)]
pub struct Recovered {
    pub signal: String,
    pub baseline: Value,
    pub incident: Value,
    pub now: Value,
    pub recovered: bool,
}

/// One of an incident's causes.
#[derive(Clone, Serialize, Deserialize)]
pub struct CauseShare {
    pub cause: String,
    /// Its part of the rise, from 0 to 1.
    pub share: f64,
    pub scope: Scope,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Onset {
    Step,
    Gradual,
}

/// A worker that takes longer than others of its role for like work, or than it used to.
#[derive(Clone, Serialize, Deserialize)]
pub struct SlowWorker {
    pub model: String,
    pub worker: String,
    /// How much slower it is, in words.
    pub finding: String,
}

/// A comparison of the requests before a point in time, the *split*, with those after it.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Diagnosis {
    pub symptom: String,
    pub cause: String,
    pub evidence: Vec<Evidence>,
    pub changes: Vec<Change>,
    /// What the operator should do.
    pub next: String,
    pub model: String,
    pub split: Option<Timestamp>,
    /// How many requests came before the split, and how many after it.
    pub requests: [usize; 2],
    /// Every symptom, the worst first.
    pub moved: Vec<String>,
    pub groups: Vec<Group>,
    pub recovery: Option<Recovery>,
    /// The largest first. `cause` is the first of them.
    pub causes: Vec<CauseShare>,
    /// The traffic in which the first cause lies.
    pub scope: Scope,
    pub onset: Option<Onset>,
    /// How much worse the symptom is, in words.
    pub rise: String,
    /// The keys whose requests have the symptom. It is empty if there are no keys.
    pub affected_keys: Vec<String>,
    /// Those of all models, whatever the cause is.
    pub slow_workers: Vec<SlowWorker>,
    /// Whether there is an incident, and its model still gets requests.
    pub ongoing: bool,
    /// All that matters, in one paragraph.
    pub verdict: String,
    /// How many times worse the worst symptom has become.
    #[serde(skip)]
    pub(super) severity: f64,
}
