//! Parses the addresses of Unix sockets, passes descriptors over them, and sets socket options.
#![allow(unsafe_code)]

use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::SocketAddr;

use nix::sys::socket::{
    ControlMessage, ControlMessageOwned, MsgFlags, getsockopt, recvmsg, sendmsg, sockopt,
};

/// A path, or `@NAME` for an abstract socket, which leaves nothing behind.
pub fn address(text: &str) -> io::Result<SocketAddr> {
    match text.strip_prefix('@') {
        Some(name) => SocketAddr::from_abstract_name(name),
        None => SocketAddr::from_pathname(text),
    }
}

/// An abstract socket has no file permissions, so its listener must check this itself.
pub fn peer_is_this_user(socket: impl AsFd) -> bool {
    getsockopt(&socket, sockopt::PeerCredentials)
        .is_ok_and(|peer| peer.uid() == nix::unistd::geteuid().as_raw())
}

/// Root could signal or trace this process anyway.
pub fn peer_is_this_user_or_root(socket: impl AsFd) -> bool {
    peer_is_this_user(&socket)
        || getsockopt(&socket, sockopt::PeerCredentials).is_ok_and(|peer| peer.uid() == 0)
}

/// The process that listens at the other end, or that has connected from there.
pub fn peer_pid(socket: impl AsFd) -> io::Result<i32> {
    Ok(getsockopt(&socket, sockopt::PeerCredentials)?.pid())
}

pub fn send_descriptors(socket: impl AsFd, descriptors: &[&OwnedFd]) -> io::Result<()> {
    let raw: Vec<_> = descriptors.iter().map(|fd| fd.as_raw_fd()).collect();
    let rights = [ControlMessage::ScmRights(&raw)];
    sendmsg::<()>(
        socket.as_fd().as_raw_fd(),
        &[IoSlice::new(&[0])],
        &rights,
        MsgFlags::MSG_NOSIGNAL,
        None,
    )?;
    Ok(())
}

pub fn receive_descriptors<const N: usize>(socket: impl AsFd) -> io::Result<[OwnedFd; N]> {
    let mut byte = [0];
    let mut space = nix::cmsg_space!([RawFd; N]);
    let mut buffers = [IoSliceMut::new(&mut byte)];
    let message = recvmsg::<()>(
        socket.as_fd().as_raw_fd(),
        &mut buffers,
        Some(&mut space),
        MsgFlags::MSG_CMSG_CLOEXEC,
    )?;
    let mut received = Vec::new();
    for control in message.cmsgs()? {
        if let ControlMessageOwned::ScmRights(raw) = control {
            // SAFETY: the kernel has just made these descriptors for us, so nothing else owns them.
            received.extend(
                raw.into_iter()
                    .map(|fd| unsafe { OwnedFd::from_raw_fd(fd) }),
            );
        }
    }
    received
        .try_into()
        .map_err(|_| io::Error::other("the peer sent the wrong number of descriptors"))
}

/// Ends a TCP connection whose peer has taken none of what was written for this long.
pub fn give_up_after(socket: &impl std::os::fd::AsFd, limit: std::time::Duration) {
    let _ = nix::sys::socket::setsockopt(
        socket,
        nix::sys::socket::sockopt::TcpUserTimeout,
        &(limit.as_millis() as u32),
    );
}
