//! Watches a worker's process: whether it makes progress, and why it ended.

use std::error::Error;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::time::Duration;

use jitllm_clock::timeout;
use jitllm_sys::process::{oom_kills, tied_child};
use tokio::process::Child;
use tokio::time::{Interval, MissedTickBehavior, interval};
use tonic::{Code, Status};

use super::config::ModelConfig;
use crate::error::ApiError;
use crate::observe::model_metrics::CrashReason;
use crate::pager::PagerAttachment;

/// A dying process closes its socket before it can be waited for.
const EXIT_AFTER_CLOSE: Duration = Duration::from_secs(2);
/// A process that is stuck in a driver or a disk does not even die.
const KILL_DEADLINE: Duration = Duration::from_secs(10);
/// Silence is counted in checks and not by the clock, so that a pause of the whole container is no
/// stall.
const CHECKS_PER_STALL: u32 = 8;
const SIGKILL: i32 = 9;

/// The first sign that a worker is of no more use.
pub enum Fault {
    Stream(Status),
    Silence,
    NewPager,
}

pub struct Crash {
    pub reason: CrashReason,
    /// This continues a sentence that starts with the worker.
    pub cause: String,
    /// The worker sent this error before it exited by itself.
    pub final_error: Option<ApiError>,
}

impl Crash {
    pub fn new(reason: CrashReason, cause: impl Into<String>) -> Self {
        Self {
            reason,
            cause: cause.into(),
            final_error: None,
        }
    }
}

pub struct Process {
    child: Child,
    pager: PagerAttachment,
    checks: Interval,
    silent_checks: u32,
    oom_kills: u64,
}

impl Process {
    /// The worker's standard input is its socket, so there is no address to guard or to clean up.
    pub fn spawn(
        config: &ModelConfig,
        pager: PagerAttachment,
    ) -> std::io::Result<(Self, UnixStream)> {
        let (ours, theirs) = UnixStream::pair()?;
        let mut command = tokio::process::Command::from(tied_child());
        let child = command
            .arg("worker")
            .stdin(OwnedFd::from(theirs))
            .kill_on_drop(true)
            .spawn()?;
        let mut checks = interval(config.settings.worker.stall_timeout / CHECKS_PER_STALL);
        checks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let process = Self {
            child,
            pager,
            checks,
            silent_checks: 0,
            oom_kills: oom_kills(),
        };
        Ok((process, ours))
    }

    pub fn pid(&self) -> u32 {
        self.child.id().unwrap_or(0)
    }

    /// Waits for the worker's next message. It is as safe to cancel as that is.
    pub async fn receive<T>(
        &mut self,
        message: impl Future<Output = Result<T, Status>>,
    ) -> Result<T, Fault> {
        let mut message = std::pin::pin!(message);
        while self.silent_checks <= CHECKS_PER_STALL {
            tokio::select! {
                biased;
                () = self.pager.wait_for_new_pager() => return Err(Fault::NewPager),
                result = &mut message => {
                    self.silent_checks = 0;
                    return result.map_err(Fault::Stream);
                }
                _ = self.checks.tick() => {
                    self.silent_checks += 1;
                    self.oom_kills = oom_kills();
                }
            }
        }
        Err(Fault::Silence)
    }

    /// Awaits `drain` and then the exit. The process is killed if they take longer than `deadline`.
    pub async fn end(
        &mut self,
        deadline: Duration,
        drain: impl Future<Output = ()>,
    ) -> Option<std::process::ExitStatus> {
        let exit = async {
            drain.await;
            self.child.wait().await
        };
        let status = timeout(deadline, exit).await.ok().and_then(Result::ok);
        if status.is_none() {
            let _ = timeout(KILL_DEADLINE, self.child.kill()).await;
        }
        status
    }

    /// Ends a faulty worker and finds the cause. It returns when the worker's memory is free.
    pub async fn reap(mut self, fault: Fault) -> Crash {
        let is_disconnected = match &fault {
            Fault::Stream(status) => status.source().is_some() || status.code() == Code::Unknown,
            Fault::Silence | Fault::NewPager => false,
        };
        let deadline = if is_disconnected {
            EXIT_AFTER_CLOSE
        } else {
            Duration::ZERO
        };
        let exit = self.end(deadline, async {}).await;
        if !self.pager.detach().await {
            return Crash::new(CrashReason::Pager, "lost its pager");
        }
        match (fault, exit) {
            (Fault::Stream(status), _) if !is_disconnected => {
                let cause = format!("failed ({})", status.message());
                Crash {
                    final_error: Some(status.into()),
                    ..Crash::new(CrashReason::Died, cause)
                }
            }
            (_, Some(exit)) if exit.signal() == Some(SIGKILL) && oom_kills() > self.oom_kills => {
                Crash::new(
                    CrashReason::OutOfMemory,
                    "was killed for want of memory (lower -host-mem)",
                )
            }
            (_, Some(exit)) => Crash::new(CrashReason::Died, format!("ended ({exit})")),
            (Fault::Stream(status), None) => {
                Crash::new(CrashReason::Died, format!("ended ({})", status.message()))
            }
            _ => {
                let limit = self.checks.period() * CHECKS_PER_STALL;
                Crash::new(
                    CrashReason::Stalled,
                    format!("made no progress for {limit:?} (-stall-timeout)"),
                )
            }
        }
    }
}
