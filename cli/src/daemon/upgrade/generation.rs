//! The keeper's handle on one generation of the server.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use jitllm_gateway::Sockets;
use jitllm_sys::process::tied_command;
use jitllm_sys::socket::send_descriptors;
use tokio::process::{Child, Command};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender};
use tokio::task::JoinSet;

use super::link::Link;
use super::messages::{Notice, Order, SUCCESSOR_VARIABLE};

/// After a process's exit, its last notices may still be unread.
const LAST_NOTICES_DEADLINE: Duration = Duration::from_secs(1);

pub enum Event {
    Notice(Notice),
    /// The error says how it ended, unless that was in good order.
    Ended(Result<(), String>),
}

/// Each event comes with the process id of its generation.
pub type Events = UnboundedSender<(u32, Event)>;

/// Dropping this kills the generation's process, unless that is the keeper's own.
pub struct Generation {
    pub pid: u32,
    orders: UnboundedSender<Order>,
    _watcher: JoinSet<()>,
}

impl Generation {
    /// The one in the keeper's own process.
    pub fn first(link: Link<Order, Notice>, events: Events) -> Self {
        Self::watched(std::process::id(), link, None, events)
    }

    /// Runs `program` with this process's own arguments and environment.
    pub fn start(program: &Path, sockets: &Sockets, events: Events) -> io::Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        send_descriptors(&ours, &sockets.0.each_ref())?;
        ours.set_nonblocking(true)?;
        let link = Link::over(tokio::net::UnixStream::from_std(ours)?);
        let child = Command::from(tied_command(program))
            .args(std::env::args_os().skip(1))
            .env(SUCCESSOR_VARIABLE, "1")
            .stdin(OwnedFd::from(theirs))
            .kill_on_drop(true)
            .spawn()?;
        let pid = child.id().unwrap_or_default();
        Ok(Self::watched(pid, link, Some(child), events))
    }

    fn watched(pid: u32, link: Link<Order, Notice>, child: Option<Child>, events: Events) -> Self {
        let mut watcher = JoinSet::new();
        watcher.spawn(async move {
            let report = |event| _ = events.send((pid, event));
            let end = watch(link.receiver, child, &report).await;
            report(Event::Ended(end));
        });
        Self {
            pid,
            orders: link.sender,
            _watcher: watcher,
        }
    }

    pub fn order(&self, order: Order) {
        let _ = self.orders.send(order);
    }
}

async fn watch(
    mut notices: UnboundedReceiver<Notice>,
    child: Option<Child>,
    report: &impl Fn(Event),
) -> Result<(), String> {
    let mut forward = std::pin::pin!(async {
        while let Some(notice) = notices.recv().await {
            report(Event::Notice(notice));
        }
    });
    let Some(mut child) = child else {
        forward.await;
        return Ok(());
    };
    let exit = tokio::select! {
        () = &mut forward => child.wait().await,
        exit = child.wait() => {
            let _ = jitllm_clock::timeout(LAST_NOTICES_DEADLINE, forward).await;
            exit
        }
    };
    match exit {
        Ok(status) if status.success() => Ok(()),
        Ok(status) => Err(status.to_string()),
        Err(error) => Err(error.to_string()),
    }
}
