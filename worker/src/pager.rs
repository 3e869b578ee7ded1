//! The worker's session with the pager. Its calls block, for the engine's thread.

use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering::Acquire;
use std::time::Duration;

use jitllm_container::ModelFile;
use jitllm_proto::pager::{OpenRequest, ReserveRequest, frames_address, pager_client::PagerClient};
use jitllm_proto::{PROTOCOL, channel, connect};
use jitllm_sys::{control, mapping, socket};
use tokio::runtime::Handle;
use tonic::transport::Channel;
use tonic::{Response, Status};

use crate::Error;

const CALL_DEADLINE: Duration = Duration::from_secs(30);
/// A load may take as long as a disk of this many bytes a second would need.
const SLOWEST_DISK: u64 = 2 << 20;

/// A model's pages, in memory that the pager owns.
pub struct Frames {
    memory: mapping::ReadOnly,
    table: control::Segment,
}

impl Frames {
    /// Valid while the session that leased the frames lasts.
    pub fn bytes(&self, page: usize, offset: usize, len: usize) -> &[u8] {
        let frame = self.table.words()[page].load(Acquire) as usize;
        self.memory.get(frame + offset, len).expect("the pager's frame table matches its frames")
    }
}

pub struct PagerSession {
    runtime: Handle,
    client: PagerClient<Channel>,
    /// The pager takes everything back when this closes.
    socket: UnixStream,
    id: u64,
}

impl PagerSession {
    /// Another thread must be driving `runtime`.
    pub fn connect(runtime: Handle, address: &str) -> Result<Self, Error> {
        let begin = || {
            let (mut socket, mut id) = (connect(&frames_address(address))?, [0; 8]);
            socket.set_read_timeout(Some(CALL_DEADLINE))?;
            socket.read_exact(&mut id)?;
            let client = PagerClient::new(runtime.block_on(channel(connect(address)?))?);
            Ok(Self { runtime, client, socket, id: u64::from_le_bytes(id) })
        };
        begin().map_err(|error| Error::System("cannot reach the pager", error))
    }

    /// Leases the model's frames and reserves `reserve_bytes`. Also returns the pager's whole budget.
    pub fn open(&mut self, file: &ModelFile, reserve_bytes: u64) -> Result<(Frames, u64), Error> {
        let path = std::path::absolute(file.path())
            .map_err(|error| Error::System("cannot find the model", error))?;
        let request = OpenRequest {
            protocol: PROTOCOL,
            session: self.id,
            path: path.as_os_str().as_bytes().to_vec(),
            digest: file.digest().to_string(),
            reserve_bytes,
        };
        let deadline = CALL_DEADLINE + Duration::from_secs(file.weight_bytes() / SLOWEST_DISK);
        let reply = call(&self.runtime, deadline, self.client.open(request))?;
        let map = || {
            let [memory, table] = socket::receive_descriptors(&self.socket)?;
            io::Result::Ok(Frames {
                memory: mapping::ReadOnly::map(memory)?,
                table: control::Segment::open(table)?,
            })
        };
        let frames = map().map_err(|error| Error::System("cannot map the pager's frames", error))?;
        frames.memory.prefault();
        Ok((frames, reply.budget_bytes))
    }

    /// Returns how many of the units were granted.
    pub fn reserve(&mut self, unit_bytes: usize, units: usize) -> Result<usize, Error> {
        let request = ReserveRequest { session: self.id, unit_bytes: unit_bytes as u64, units: units as u64 };
        Ok(call(&self.runtime, CALL_DEADLINE, self.client.reserve(request))?.units as usize)
    }

    /// Resolves when the pager has gone. Call it after [`Self::open`], which is the socket's last reader.
    pub fn closed(&self) -> io::Result<impl Future<Output = ()> + use<>> {
        let socket = self.socket.try_clone()?;
        socket.set_nonblocking(true)?;
        Ok(async move {
            if let Ok(mut socket) = tokio::net::UnixStream::from_std(socket) {
                let _ = tokio::io::AsyncReadExt::read_u8(&mut socket).await;
            }
        })
    }
}

fn call<T>(
    runtime: &Handle,
    deadline: Duration,
    call: impl Future<Output = Result<Response<T>, Status>>,
) -> Result<T, Status> {
    let late =
        |_| Status::deadline_exceeded(format!("the pager did not answer in {deadline:?}; check the disk"));
    runtime
        .block_on(async { tokio::time::timeout(deadline, call).await.map_err(late)? })
        .map(Response::into_inner)
}
