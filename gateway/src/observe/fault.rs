//! A fault is something that is wrong now. It shows in `/health` and in the metrics until it passes.

use std::collections::BTreeMap;
use std::sync::Mutex;

use super::lock;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum FaultKind {
    DamagedPage,
    /// The last load failed, or the model's workers keep crashing.
    Load,
    Draft,
    KvCache,
    RequestLog,
    StateDisk,
    Marks,
}

impl FaultKind {
    pub const OF_MODELS: [Self; 4] = [Self::DamagedPage, Self::Load, Self::Draft, Self::KvCache];
    pub const OF_SERVER: [Self; 3] = [Self::RequestLog, Self::StateDisk, Self::Marks];

    pub fn label(self) -> &'static str {
        match self {
            Self::DamagedPage => "damaged_page",
            Self::Load => "load",
            Self::Draft => "draft",
            Self::KvCache => "kv_cache",
            Self::RequestLog => "request_log",
            Self::StateDisk => "state_disk",
            Self::Marks => "marks",
        }
    }

    pub fn fails_requests(self) -> bool {
        matches!(self, Self::DamagedPage | Self::Load)
    }
}

/// Each has its cause and its fix.
pub type Faults = BTreeMap<FaultKind, String>;

/// The faults that are no one model's.
#[derive(Default)]
pub struct ServerFaults(Mutex<Faults>);

impl ServerFaults {
    /// `None` says that there is no such fault. Its start and its end are logged.
    pub fn set(&self, kind: FaultKind, why: Option<String>) {
        let before = match &why {
            Some(why) => lock(&self.0).insert(kind, why.clone()),
            None => lock(&self.0).remove(&kind),
        };
        match (before, why) {
            (None, Some(why)) => tracing::warn!("{why}"),
            (Some(_), None) => tracing::info!("the fault `{}` has passed", kind.label()),
            _ => {}
        }
    }

    pub fn now(&self) -> Faults {
        lock(&self.0).clone()
    }
}
