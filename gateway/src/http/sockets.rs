//! The sockets on which connections arrive. A server shares them with those that replace it.
//!
//! Beside the listener there is a *relay*, which is a pair of Unix sockets. A server that has been
//! replaced passes its open connections through that, each between two requests. Closing them
//! instead would race with their clients' next requests.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream as StdUnixStream;
use std::time::Duration;

use jitllm_sys::socket::{receive_descriptors, send_descriptors};
use tokio::io::Interest;
use tokio::net::{TcpListener, TcpStream, UnixStream};

/// The relay is full only if the new server hangs.
const RELAY_DEADLINE: Duration = Duration::from_secs(10);

/// The listener, and the relay's sending and receiving ends.
pub struct Sockets(pub [OwnedFd; 3]);

impl Sockets {
    pub fn around(listener: std::net::TcpListener) -> io::Result<Self> {
        let (sending, receiving) = StdUnixStream::pair()?;
        listener.set_nonblocking(true)?;
        sending.set_nonblocking(true)?;
        receiving.set_nonblocking(true)?;
        Ok(Self([listener.into(), sending.into(), receiving.into()]))
    }

    pub fn try_clone(&self) -> io::Result<Self> {
        let [listener, sending, receiving] = self.0.each_ref().map(OwnedFd::try_clone);
        Ok(Self([listener?, sending?, receiving?]))
    }

    pub(crate) fn open(self) -> io::Result<(Entrance, Relay)> {
        let [listener, sending, receiving] = self.0;
        let entrance = Entrance {
            listener: TcpListener::from_std(listener.into())?,
            relayed: UnixStream::from_std(receiving.into())?,
        };
        Ok((entrance, Relay(UnixStream::from_std(sending.into())?)))
    }
}

pub struct Entrance {
    listener: TcpListener,
    relayed: UnixStream,
}

impl Entrance {
    /// Also says whether the connection came by the relay. It is safe to cancel.
    pub async fn accept(&self) -> io::Result<(TcpStream, bool)> {
        let receive = || receive_descriptors(&self.relayed);
        tokio::select! {
            accepted = self.listener.accept() => Ok((accepted?.0, false)),
            received = self.relayed.async_io(Interest::READABLE, receive) => {
                let [socket] = received?;
                Ok((TcpStream::from_std(socket.into())?, true))
            }
        }
    }
}

pub struct Relay(UnixStream);

impl Relay {
    pub async fn pass_on(&self, socket: TcpStream) -> io::Result<()> {
        let socket = OwnedFd::from(socket.into_std()?);
        let send = || send_descriptors(&self.0, &[&socket]);
        let sending = self.0.async_io(Interest::WRITABLE, send);
        let sent = jitllm_clock::timeout(RELAY_DEADLINE, sending).await;
        sent.map_err(io::Error::other)?
    }
}
