//! Every route shares one [`AppState`].

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use axum::Json;

use crate::access::token_rate::TokenRates;
use crate::error::ApiError;
use crate::memory::account::Memory;
use crate::registry::Registry;
use crate::registry::operator::Operator;
use crate::settings::HttpSettings;
use crate::upgrades::Upgrades;

pub const CONTROL_PREFIX: &str = "/jitllm/v1";

pub type JsonResult<T> = Result<Json<T>, ApiError>;

pub struct AppState {
    pub registry: Arc<Registry>,
    pub operator: Operator,
    pub settings: HttpSettings,
    pub memory: Memory,
    pub token_rates: TokenRates,
    pub upgrades: Upgrades,
    draining: AtomicBool,
}

impl AppState {
    pub fn new(
        registry: Arc<Registry>,
        operator: Operator,
        settings: HttpSettings,
        upgrades: Upgrades,
    ) -> Self {
        Self {
            registry,
            operator,
            memory: Memory::new(settings.memory_bytes),
            token_rates: TokenRates::default(),
            settings,
            upgrades,
            draining: AtomicBool::new(false),
        }
    }

    /// New generation requests are refused from now on.
    pub fn start_draining(&self) {
        self.draining.store(true, Ordering::Relaxed);
    }

    pub fn is_draining(&self) -> bool {
        self.draining.load(Ordering::Relaxed)
    }
}
