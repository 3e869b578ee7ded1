//! A Unix listener that only this user can reach, and that cleans up after itself.

use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::PathBuf;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::{fs, io};

use jitllm_sys::socket;
use tokio::net::{UnixListener, UnixStream};
use tokio_stream::Stream;

pub struct Listener {
    listener: UnixListener,
    /// The socket's file, which an abstract socket does not have.
    path: Option<PathBuf>,
}

impl Listener {
    pub fn bind(address: &str) -> io::Result<Self> {
        let parsed = socket::address(address)?;
        let path = parsed.as_pathname().map(PathBuf::from);
        if let Some(path) = &path
            && fs::symlink_metadata(path).is_ok_and(|file| file.file_type().is_socket())
            && jitllm_proto::connect(address)
                .is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
        {
            // Nobody listens on this socket, so a pager that was killed left it behind.
            fs::remove_file(path)?;
        }
        let listener = std::os::unix::net::UnixListener::bind_addr(&parsed)?;
        if let Some(path) = &path {
            fs::set_permissions(path, fs::Permissions::from_mode(0o600))?;
        }
        listener.set_nonblocking(true)?;
        Ok(Self {
            listener: UnixListener::from_std(listener)?,
            path,
        })
    }
}

impl Stream for Listener {
    type Item = io::Result<UnixStream>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context) -> Poll<Option<Self::Item>> {
        loop {
            let (stream, _) = ready!(self.listener.poll_accept(cx))?;
            if self.path.is_some() || socket::peer_is_this_user(&stream) {
                return Poll::Ready(Some(Ok(stream)));
            }
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if let Some(path) = &self.path {
            let _ = fs::remove_file(path);
        }
    }
}
