//! Shares the ledger between concurrent calls, and lets them wait until it has room.

use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use jitllm_clock::timeout;
use jitllm_paging::turns::Turns;
use jitllm_proto::pager::GOODBYE;
use jitllm_sys::host::uptime;
use tokio::net::UnixStream;
use tokio::sync::{Notify, watch};
use tokio::time::sleep;
use tonic::Status;

use crate::frame_store::READERS;
use crate::ledger::Ledger;

pub struct Service {
    ledger: Mutex<Ledger>,
    /// The table of CPU turns, which every worker is given.
    pub turns_fd: OwnedFd,
    /// A random number that tells this pager from the one before it.
    pub run_id: u64,
    /// Asks for the ledger to be reconciled.
    changed: Arc<Notify>,
    /// Announces that it has been.
    reconciled: watch::Sender<()>,
    /// Measured once, in bytes a second. The disk is measured under this lock too, so that
    /// measurements neither disturb each other nor add up in memory.
    pub memory_bandwidth: tokio::sync::Mutex<Option<f64>>,
}

impl Service {
    pub fn new(budget_bytes: u64) -> io::Result<Self> {
        let (turns, turns_fd) = Turns::create()?;
        let changed = Arc::new(Notify::new());
        Ok(Self {
            ledger: Mutex::new(Ledger::new(budget_bytes, READERS, turns, changed.clone())),
            turns_fd,
            run_id: RandomState::new().hash_one(std::process::id()),
            changed,
            reconciled: watch::Sender::new(()),
            memory_bandwidth: Default::default(),
        })
    }

    pub fn ledger(&self) -> MutexGuard<'_, Ledger> {
        let mut ledger = self.ledger.lock().unwrap_or_else(PoisonError::into_inner);
        ledger.set_time(uptime());
        ledger
    }

    /// Changes the ledger, and has it reconciled afterwards.
    pub fn update<T>(&self, change: impl FnOnce(&mut Ledger) -> T) -> T {
        let result = change(&mut self.ledger());
        self.changed.notify_one();
        result
    }

    pub async fn keep_reconciling(&self) -> ! {
        loop {
            let poll_after = self.ledger().reconcile();
            self.reconciled.send_replace(());
            tokio::select! {
                () = self.changed.notified() => {}
                () = sleep(poll_after.unwrap_or_default()), if poll_after.is_some() => {}
            }
        }
    }

    /// Calls `attempt` each time that the ledger has been reconciled, until it has a result.
    /// Returns `None` if that takes longer than `limit`.
    pub async fn retry<T>(
        &self,
        limit: Duration,
        mut attempt: impl FnMut(&mut Ledger) -> Result<Option<T>, Status>,
    ) -> Result<Option<T>, Status> {
        let mut reconciled = self.reconciled.subscribe();
        self.changed.notify_one();
        let wait = async {
            while reconciled.changed().await.is_ok() {
                if let Some(result) = attempt(&mut self.ledger())? {
                    return Ok(Some(result));
                }
            }
            Ok(None)
        };
        timeout(limit, wait).await.unwrap_or(Ok(None))
    }

    /// Returns when the reconciled ledger meets `condition`, or else after `limit`.
    pub async fn wait_until(&self, limit: Duration, condition: impl Fn(&Ledger) -> bool) {
        let _ = self
            .retry(limit, |ledger| Ok(condition(ledger).then_some(())))
            .await;
    }

    /// Keeps a session for as long as its socket is open. The kernel closes that however the worker
    /// dies, so its memory is always taken back.
    pub async fn run_session(self: Arc<Self>, socket: UnixStream) {
        let Ok(for_notices) = socket.as_fd().try_clone_to_owned() else {
            return;
        };
        let id = self.update(|ledger| ledger.begin_session(for_notices.into()));
        let budget = self.ledger().budget();
        let serve = async {
            socket.writable().await?;
            socket.try_write([id, budget].map(u64::to_le_bytes).as_flattened())?;
            loop {
                socket.readable().await?;
                let mut bytes = [0; 64];
                match socket.try_read(&mut bytes) {
                    Ok(0) => return Ok(()),
                    Ok(_) if bytes.contains(&GOODBYE) => self.ledger().keep_no_state(id),
                    Err(error) if error.kind() != io::ErrorKind::WouldBlock => return Err(error),
                    // The worker writes a byte when it has become busy.
                    _ => self.changed.notify_one(),
                }
            }
        };
        let _ = serve.await;
        self.update(|ledger| ledger.end_session(id));
    }
}
