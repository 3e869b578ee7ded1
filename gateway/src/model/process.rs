//! A worker's process: whether it makes progress, and why it ended.

use std::error::Error;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::time::Duration;

use jitllm_sys::process::{oom_kills, tied_child};
use tokio::process::Child;
use tokio::time::{Interval, MissedTickBehavior, interval, timeout};
use tonic::{Code, Status};

use super::Source;
use crate::ApiError;
use crate::pager::Tenancy;

/// A dying process closes its socket before it can be waited for.
const DEATH_DEADLINE: Duration = Duration::from_secs(2);
/// One that is stuck in a driver or a disk does not even die.
const KILL_DEADLINE: Duration = Duration::from_secs(10);
/// Silence is counted in checks and not by the clock, so that a pause of the whole container is no stall.
const CHECKS_PER_STALL: u32 = 8;
const SIGKILL: i32 = 9;

/// The first sign that a worker is of no more use.
pub enum Fault {
    Stream(Status),
    Silence,
    NewPager,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Reason {
    Died,
    Stalled,
    OutOfMemory,
    Pager,
}

impl Reason {
    pub const LABELS: [&str; 4] = ["died", "stalled", "oom", "pager"];

    pub fn label(self) -> &'static str {
        Self::LABELS[self as usize]
    }
}

pub struct Death {
    pub reason: Reason,
    /// It continues a sentence that starts with the worker.
    pub how: String,
    /// If the worker gave up of itself.
    pub last_words: Option<ApiError>,
}

impl Death {
    pub fn new(reason: Reason, how: impl Into<String>) -> Self {
        Self {
            reason,
            how: how.into(),
            last_words: None,
        }
    }
}

pub struct Process {
    child: Child,
    tenancy: Tenancy,
    checks: Interval,
    silent_checks: u32,
    oom_kills: u64,
}

impl Process {
    /// The worker's standard input is its socket, so there is no address to guard or to clean up.
    pub fn spawn(source: &Source, tenancy: Tenancy) -> std::io::Result<(Self, UnixStream)> {
        let (ours, theirs) = UnixStream::pair()?;
        let mut command = tokio::process::Command::from(tied_child());
        let child = command
            .arg("worker")
            .stdin(OwnedFd::from(theirs))
            .kill_on_drop(true)
            .spawn()?;
        let mut checks = interval(source.settings.worker.stall_timeout / CHECKS_PER_STALL);
        checks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Ok((
            Self {
                child,
                tenancy,
                checks,
                silent_checks: 0,
                oom_kills: oom_kills(),
            },
            ours,
        ))
    }

    pub fn pid(&self) -> u32 {
        self.child.id().unwrap_or(0)
    }

    /// Waits for the worker's next message. It is as safe to cancel as that is.
    pub async fn hear<T>(
        &mut self,
        message: impl Future<Output = Result<T, Status>>,
    ) -> Result<T, Fault> {
        let mut message = std::pin::pin!(message);
        while self.silent_checks <= CHECKS_PER_STALL {
            tokio::select! {
                biased;
                () = self.tenancy.ended() => return Err(Fault::NewPager),
                result = &mut message => {
                    self.silent_checks = 0;
                    return result.map_err(Fault::Stream);
                }
                _ = self.checks.tick() => (self.silent_checks, self.oom_kills) = (self.silent_checks + 1, oom_kills()),
            }
        }
        Err(Fault::Silence)
    }

    /// Kills it unless it exits of itself, which is after `farewell`, within `deadline`.
    pub async fn end(
        &mut self,
        deadline: Duration,
        farewell: impl Future<Output = ()>,
    ) -> Option<std::process::ExitStatus> {
        let exit = async {
            farewell.await;
            self.child.wait().await
        };
        let status = timeout(deadline, exit).await.ok().and_then(Result::ok);
        if status.is_none() {
            let _ = timeout(KILL_DEADLINE, self.child.kill()).await;
        }
        status
    }

    /// Returns when its memory is free.
    pub async fn bury(mut self, fault: Fault) -> Death {
        let is_cut = matches!(&fault, Fault::Stream(status) if status.source().is_some() || status.code() == Code::Unknown);
        let exit = self
            .end(
                if is_cut {
                    DEATH_DEADLINE
                } else {
                    Duration::ZERO
                },
                async {},
            )
            .await;
        if !self.tenancy.release().await {
            return Death::new(Reason::Pager, "lost its pager");
        }
        match (fault, exit) {
            (Fault::Stream(status), _) if !is_cut => {
                let how = format!("failed ({})", status.message());
                Death {
                    last_words: Some(status.into()),
                    ..Death::new(Reason::Died, how)
                }
            }
            (_, Some(exit)) if exit.signal() == Some(SIGKILL) && oom_kills() > self.oom_kills => {
                Death::new(
                    Reason::OutOfMemory,
                    "was killed for want of memory (lower -host-mem)",
                )
            }
            (_, Some(exit)) => Death::new(Reason::Died, format!("ended ({exit})")),
            (Fault::Stream(status), None) => {
                Death::new(Reason::Died, format!("ended ({})", status.message()))
            }
            _ => {
                let limit = self.checks.period() * CHECKS_PER_STALL;
                Death::new(
                    Reason::Stalled,
                    format!("made no progress for {limit:?} (-stall-timeout)"),
                )
            }
        }
    }
}
