//! The private protocols between gateway, worker and pager.

mod planner_types;

use std::io;
use std::os::unix::net::UnixStream;

use hyper_util::rt::TokioIo;
use tonic::transport::{Channel, Endpoint};

#[allow(clippy::large_enum_variant, reason = "generated code")]
pub mod worker {
    tonic::include_proto!("jitllm.worker");
}

pub mod pager {
    tonic::include_proto!("jitllm.pager");

    /// Bytes that the pager writes to a session's socket, to ask for the worker's memory.
    pub const LEAVE_IF_IDLE: u8 = 1;
    pub const LEAVE_WHEN_DONE: u8 = 2;
    pub const TRIM_KV: u8 = 3;
    /// This one may also offer memory.
    pub const RECONSIDER_DEVICES: u8 = 4;
    /// A worker writes this byte before it ends on purpose.
    pub const GOODBYE: u8 = 5;

    impl DeviceView {
        /// What models may have of the device, given the host's budget. Shared memory leaves the
        /// host a part.
        pub fn within(&self, host_budget: u64) -> u64 {
            self.usable_bytes().min(if self.shares_host_memory {
                host_budget / 4 * 3
            } else {
                u64::MAX
            })
        }
    }

    /// Where the pager at `address` takes sessions.
    pub fn frames_address(address: &str) -> String {
        format!("{address}.frames")
    }
}

/// Between a gateway and its workers. Raise it with any change that an older peer would misread.
pub const PROTOCOL: u32 = 12;
/// The same for `pager.proto` and the tables that the pager shares. A pager outlasts an upgrade, so
/// a release that raises this needs a restart.
pub const PAGER_PROTOCOL: u32 = 12;
/// Above the longest prompt, since gRPC's default of 4 MiB is not.
pub const MAX_MESSAGE_BYTES: usize = 256 << 20;

pub fn check_protocol(theirs: u32, ours: u32) -> Result<(), tonic::Status> {
    if theirs == ours {
        return Ok(());
    }
    Err(tonic::Status::failed_precondition(format!(
        "the processes speak protocols {theirs} and {ours}; restart them all from one jitllm release"
    )))
}

/// A gRPC channel over a connected socket.
pub async fn channel(socket: UnixStream) -> io::Result<Channel> {
    socket.set_nonblocking(true)?;
    let mut socket = Some(tokio::net::UnixStream::from_std(socket)?);
    let connector = tower::service_fn(move |_| {
        std::future::ready(
            socket
                .take()
                .map(TokioIo::new)
                .ok_or(io::Error::from(io::ErrorKind::NotConnected)),
        )
    });
    // A small window keeps a worker from running far ahead of a gateway that has asked it to pause.
    let endpoint = Endpoint::from_static("http://local").initial_stream_window_size(64 << 10);
    endpoint
        .connect_with_connector(connector)
        .await
        .map_err(io::Error::other)
}

/// Connects to a path or to `@NAME`.
pub fn connect(address: &str) -> io::Result<UnixStream> {
    UnixStream::connect_addr(&jitllm_sys::socket::address(address)?)
}
