//! The socket on which a keeper is asked for an upgrade. The keeper's process id is its address, so
//! systemd and the package need neither the server's address nor a key.

use std::io;

use jitllm_api::UpgradeRequest;
use jitllm_sys::socket::{self, peer_is_this_user_or_root, peer_pid};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::mpsc::UnboundedSender;

use super::link::Link;
use super::messages::{Failure, Outcome};

pub struct Asked {
    pub request: UpgradeRequest,
    pub caller: UnboundedSender<Outcome>,
}

fn address(pid: u32) -> io::Result<std::os::unix::net::SocketAddr> {
    // Containers that share a network share these names too, and each may have a process 1.
    let namespace = std::fs::read_link("/proc/self/ns/pid").unwrap_or_default();
    socket::address(&format!("@jitllm-upgrade-{}-{pid}", namespace.display()))
}

pub fn listen() -> io::Result<UnixListener> {
    let listener = std::os::unix::net::UnixListener::bind_addr(&address(std::process::id())?)?;
    listener.set_nonblocking(true)?;
    UnixListener::from_std(listener)
}

/// Never returns.
pub async fn take(listener: UnixListener, asked: UnboundedSender<Asked>) {
    loop {
        let Ok((socket, _)) = listener.accept().await else {
            // The process is out of descriptors.
            tokio::time::sleep(std::time::Duration::from_millis(100)).await;
            continue;
        };
        if !peer_is_this_user_or_root(&socket) {
            continue;
        }
        let mut link = Link::over(socket);
        let asked = asked.clone();
        tokio::spawn(async move {
            if let Some(request) = link.receiver.recv().await {
                let caller = link.sender;
                let _ = asked.send(Asked { request, caller });
            }
        });
    }
}

pub async fn ask(pid: u32, request: UpgradeRequest) -> Outcome {
    let connect = async {
        let socket = UnixStream::connect_addr(&address(pid)?.into()).await?;
        match u32::try_from(peer_pid(&socket)?) {
            Ok(peer) if peer == pid => Ok(socket),
            _ => Err(io::Error::other("another process has its socket")),
        }
    };
    let socket = connect.await.map_err(|error| {
        Failure::needing_restart(format!(
            "process {pid} takes no upgrades ({error}); it is not the one that was started as \
             `jitllmd serve`, is still starting, or is of an older release and needs a restart"
        ))
    })?;
    let mut link = Link::over(socket);
    link.send(request);
    link.receiver.recv().await.unwrap_or_else(|| {
        Err(Failure::new(format!(
            "process {pid} did not answer; ask as its user or as root, and see the server's log"
        )))
    })
}
