//! The signals by which an operator stops a process, or has it read its configuration again.

use std::io;

use tokio::signal::unix::{Signal, SignalKind, signal};

/// SIGTERM and SIGINT.
pub struct StopSignals {
    terminate: Signal,
    interrupt: Signal,
}

impl StopSignals {
    pub fn catch() -> io::Result<Self> {
        Ok(Self {
            terminate: signal(SignalKind::terminate())?,
            interrupt: signal(SignalKind::interrupt())?,
        })
    }

    pub async fn next(&mut self) {
        tokio::select! {
            _ = self.terminate.recv() => {}
            _ = self.interrupt.recv() => {}
        }
    }
}

pub enum Signalled {
    Stop,
    Reload,
}

pub struct ServerSignals {
    pub stop: StopSignals,
    hangup: Signal,
}

impl ServerSignals {
    pub fn catch() -> io::Result<Self> {
        Ok(Self {
            stop: StopSignals::catch()?,
            hangup: signal(SignalKind::hangup())?,
        })
    }

    pub async fn next(&mut self) -> Signalled {
        tokio::select! {
            () = self.stop.next() => Signalled::Stop,
            _ = self.hangup.recv() => Signalled::Reload,
        }
    }
}
