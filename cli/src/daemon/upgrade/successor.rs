//! The start of a generation that is to replace another.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{anyhow, bail};
use jitllm_api::Upgraded;
use jitllm_gateway::{Inheritance, Server, Sockets};
use jitllm_sys::socket::receive_descriptors;

use super::follower::Follower;
use super::link::{Link, line};
use super::messages::{Failure, Notice, Order, SUCCESSOR_VARIABLE, Terms};
use crate::daemon::signals::ServerSignals;

pub struct Successor {
    pub terms: Terms,
    sockets: Sockets,
}

pub fn is_successor() -> bool {
    std::env::var_os(SUCCESSOR_VARIABLE).is_some()
}

fn keeper_socket() -> io::Result<UnixStream> {
    Ok(io::stdin().as_fd().try_clone_to_owned()?.into())
}

/// Gives the keeper the reason, for whoever asked for the upgrade.
pub fn report_failure(error: &anyhow::Error) {
    let failure = error.downcast_ref::<Failure>().cloned();
    let notice = Notice::Failed(failure.unwrap_or_else(|| Failure::new(format!("{error:#}"))));
    let _ = keeper_socket().and_then(|mut socket| socket.write_all(&line(&notice)));
}

impl Successor {
    pub fn receive() -> anyhow::Result<(Self, Inheritance)> {
        let socket = keeper_socket()?;
        let sockets = receive_descriptors(&socket).map_err(|error| {
            anyhow!("no server has passed its sockets: {error}; unset {SUCCESSOR_VARIABLE}")
        })?;
        // The keeper says nothing more until it has an answer, so the buffer takes only this line.
        let mut line = String::new();
        BufReader::new(socket).read_line(&mut line)?;
        let Ok(Order::Start { terms, inheritance }) = serde_json::from_str(&line) else {
            let why = "this release cannot take over from the running one; restart the server";
            bail!(Failure::needing_restart(why.into()));
        };
        let sockets = Sockets(sockets);
        let inheritance = serde_json::from_value(inheritance)?;
        Ok((Self { terms, sockets }, inheritance))
    }

    /// Refuses what differs from the running server's, of all that only a restart can change.
    pub fn check(&self, fixed: &BTreeMap<String, String>) -> Result<(), Failure> {
        for (name, old) in &self.terms.fixed {
            if let Some(new) = fixed.get(name).filter(|new| *new != old) {
                return Err(Failure::needing_restart(format!(
                    "{name} has changed from {old} to {new}, which an upgrade cannot apply; \
                     restart the server, and a separate pager too"
                )));
            }
        }
        Ok(())
    }

    /// Tells the keeper that `server` is ready, and serves once it says so.
    pub async fn run(
        self,
        server: Arc<Server>,
        drain: Duration,
        signals: ServerSignals,
    ) -> io::Result<()> {
        let socket = keeper_socket()?;
        socket.set_nonblocking(true)?;
        let mut keeper = Link::over(tokio::net::UnixStream::from_std(socket)?);
        let upgraded = Upgraded {
            version: env!("CARGO_PKG_VERSION").into(),
            pid: std::process::id(),
            loaded: server.loaded_models().await,
        };
        keeper.send(Notice::Ready { upgraded, drain });
        // Until then it may still be killed, and so must hold no connection.
        let Some(Order::Serve) = keeper.receiver.recv().await else {
            return Ok(());
        };
        server.record_upgrade();
        let follower = Follower::new(server, keeper, Some(signals));
        let is_activated = self.terms.activated.is_some();
        follower.run(self.sockets, is_activated).await
    }
}
