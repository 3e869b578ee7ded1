//! Watches the pager, so that one that hangs is found even while no worker needs it.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use jitllm_clock::awake_since;
use tokio::sync::watch;
use tokio::time::sleep;

use super::{Owner, PagerLink};
use crate::error::{ApiError, ErrorCode};

const LONGEST_PAUSE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct PagerHealth {
    /// Why the pager has not answered for too long.
    problem: watch::Sender<Option<ApiError>>,
    pub(super) hangs: AtomicU64,
}

impl PagerHealth {
    pub fn check(&self) -> Result<(), ApiError> {
        self.problem.borrow().as_ref().map_or(Ok(()), |why| {
            let message = format!("no model can be served: {why}");
            Err(ApiError::new(ErrorCode::NoModel, message))
        })
    }

    /// Its metrics, which belong to no model.
    pub fn render(&self) -> String {
        let is_up = u8::from(self.problem.borrow().is_none());
        let hangs = self.hangs.load(Relaxed);
        format!(
            "# HELP jitllm_pager_up 0 while the pager does not answer.\n\
             # TYPE jitllm_pager_up gauge\n\
             jitllm_pager_up {is_up}\n\
             # HELP jitllm_pager_hangs_total Checks that the pager did not answer in time.\n\
             # TYPE jitllm_pager_hangs_total counter\n\
             jitllm_pager_hangs_total {hangs}\n"
        )
    }

    fn set(&self, problem: Option<ApiError>) {
        match (self.problem.send_replace(problem.clone()), problem) {
            (None, Some(problem)) => tracing::error!("{problem}"),
            (Some(_), None) => tracing::info!("the pager answers again"),
            _ => {}
        }
    }
}

impl PagerLink {
    /// `stall_timeout` gives the present value of that flag.
    pub(crate) async fn watch(&self, stall_timeout: impl Fn() -> Duration) -> ! {
        let mut answered_at = Instant::now();
        loop {
            let limit = stall_timeout();
            // A hang may begin just after an answer, so a pause and a check must fit in the limit.
            let patience = limit / 4 * 3;
            // A private pager is being replaced by then, which is no reason to turn clients away.
            let grace = match self.owner {
                Owner::Operator => patience,
                _ => limit,
            };
            match self.run_within(patience).await {
                Ok(_) => {
                    answered_at = Instant::now();
                    self.health.set(None);
                }
                Err(error) if awake_since(answered_at) >= grace => self.health.set(Some(error)),
                Err(_) => {}
            }
            sleep(LONGEST_PAUSE.min(limit / 8)).await;
        }
    }
}
