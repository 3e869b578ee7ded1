//! Gets the socket that the server listens on, from systemd or by binding `-addr`.

use std::io;
use std::net::{SocketAddr, TcpListener};

use anyhow::{anyhow, bail};
use listenfd::ListenFd;
use tokio::net::TcpSocket;

pub enum Listener {
    /// It listens already, and goes on listening while no server runs.
    Activated(TcpListener),
    Bound(TcpSocket, SocketAddr),
}

/// The socket of systemd's socket activation, if there is one. Call this before any thread starts.
pub fn activated() -> anyhow::Result<Option<TcpListener>> {
    const FIX: &str = "give the socket unit one ListenStream= with a TCP address";
    let mut passed = ListenFd::from_env();
    if passed.len() > 1 {
        bail!("{} sockets were passed; {FIX}", passed.len());
    }
    passed
        .take_tcp_listener(0)
        .map_err(|error| anyhow!("cannot use the socket that was passed: {error}; {FIX}"))
}

fn cannot_listen(address: SocketAddr, error: &io::Error) -> anyhow::Error {
    anyhow!("cannot listen on {address}: {error}; stop what holds it, or use another -addr")
}

impl Listener {
    /// A taken port fails at once, but connections are refused until [`Self::listen`].
    pub fn bind(address: SocketAddr) -> anyhow::Result<Self> {
        let bind = || {
            let socket = match address {
                SocketAddr::V4(_) => TcpSocket::new_v4()?,
                SocketAddr::V6(_) => TcpSocket::new_v6()?,
            };
            socket.set_reuseaddr(true)?;
            socket.bind(address)?;
            Ok(Self::Bound(socket, address))
        };
        bind().map_err(|error| cannot_listen(address, &error))
    }

    pub fn listen(self) -> anyhow::Result<TcpListener> {
        match self {
            Self::Activated(listener) => Ok(listener),
            Self::Bound(socket, address) => socket
                .listen(4096)
                .and_then(tokio::net::TcpListener::into_std)
                .map_err(|error| cannot_listen(address, &error)),
        }
    }
}
