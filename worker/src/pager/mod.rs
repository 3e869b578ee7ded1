//! The worker's session with the pager. Its calls block, for the engine's thread.

mod frames;

use std::collections::HashMap;
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::time::Duration;

pub use frames::Frames;
use jitllm_container::ModelFile;
use jitllm_devices::Candidate;
use jitllm_planner::DeviceMemory;
use jitllm_proto::pager::pager_client::PagerClient;
use jitllm_proto::pager::{
    CommitDevicesRequest, DeviceReservation, DeviceView, GOODBYE, OpenRequest, Predecessor,
    QueryDevicesRequest, ReleaseRequest, ReserveRequest, WeightLimits, frames_address,
};
use jitllm_proto::{PAGER_PROTOCOL, channel, connect};
use jitllm_sys::socket;
use tokio::runtime::Handle;
use tonic::transport::Channel;
use tonic::{Response, Status};

use crate::cache::Shortage;
use crate::{Error, progress};

const CALL_DEADLINE: Duration = Duration::from_secs(30);
/// A load may take as long as a disk of this many bytes a second would need.
const SLOWEST_DISK: u64 = 2 << 20;

/// What a worker asks for, beside its model's frames.
pub struct OpenOptions {
    pub maxmem_bytes: Option<u64>,
    pub pin: bool,
    pub reserve_bytes: u64,
    /// `None` for a model that computes within the turns of another.
    pub threads: Option<usize>,
    /// How long it waits for other models to make room.
    pub patience: Duration,
    /// Whether its KV pool is to outlive it.
    pub keeps_state: bool,
    pub predecessor: Option<Predecessor>,
    /// The NUMA node whose own copy of the weights it reads.
    pub node: Option<u32>,
}

pub struct Opened {
    pub frames: Frames,
    /// The part of the weights' budget that nothing can take.
    pub floor_bytes: u64,
    pub state: StateFiles,
}

/// The memory that outlives a worker. It is empty, or as a dead one left it.
pub struct StateFiles {
    pub blocks: OwnedFd,
    pub catalog: OwnedFd,
    /// The reservation that came with it, beyond what was asked for.
    pub inherited_bytes: u64,
}

pub struct BlockGrant {
    pub blocks: usize,
    /// The required blocks would not fit even if every model left that can be asked to.
    pub can_never_fit: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum DeviceQuery {
    /// The candidates' figures of free memory are fresh from their drivers.
    WithSurvey,
    /// The pager goes by the figures that it has.
    Again,
    /// The same, as if this model were the only busy one. No commit has to follow.
    DryRun,
}

/// What a worker holds of GPUs. Both maps are by the device's key.
pub struct DeviceCommit {
    pub bytes: HashMap<String, u64>,
    /// The part by which its KV pool has grown.
    pub grown_bytes: HashMap<String, u64>,
    pub host_layers: usize,
    pub host_expert_layers: usize,
    pub would_use_more: bool,
    pub is_required: bool,
}

pub struct PagerSession {
    runtime: Handle,
    client: PagerClient<Channel>,
    /// The pager takes everything back when this closes.
    socket: UnixStream,
    pub id: u64,
    /// The pager's whole budget.
    pub budget: u64,
}

impl PagerSession {
    /// Another thread must be driving `runtime`.
    pub fn connect(runtime: Handle, address: &str) -> Result<Self, Error> {
        let begin = || {
            let mut socket = connect(&frames_address(address))?;
            let mut greeting = [[0; 8]; 2];
            socket.set_read_timeout(Some(CALL_DEADLINE))?;
            socket.read_exact(greeting.as_flattened_mut())?;
            let [id, budget] = greeting.map(u64::from_le_bytes);
            let client = PagerClient::new(runtime.block_on(channel(connect(address)?))?);
            Ok(Self {
                runtime,
                client,
                socket,
                id,
                budget,
            })
        };
        begin().map_err(|error| Error::System("cannot reach the pager", error))
    }

    pub fn open(&mut self, file: &ModelFile, options: OpenOptions) -> Result<Opened, Error> {
        let OpenOptions {
            maxmem_bytes,
            pin,
            reserve_bytes,
            threads,
            patience,
            keeps_state,
            predecessor,
            node,
        } = options;
        let path = std::path::absolute(file.path())
            .map_err(|error| Error::System("cannot find the model", error))?;
        let request = OpenRequest {
            protocol: PAGER_PROTOCOL,
            session: self.id,
            path: path.as_os_str().as_bytes().to_vec(),
            digest: file.digest().to_string(),
            reserve_bytes,
            limits: Some(WeightLimits { maxmem_bytes, pin }),
            patience_seconds: patience.as_secs_f64(),
            keeps_state,
            predecessor,
            node,
        };
        let reading = CALL_DEADLINE + Duration::from_secs(file.weight_bytes() / SLOWEST_DISK);
        let reply = call(
            &self.runtime,
            reading.saturating_add(patience),
            self.client.open(request),
        )?;
        let map = || {
            let [for_frames @ .., blocks, catalog] =
                socket::receive_descriptors::<6>(&self.socket)?;
            self.socket.set_nonblocking(true)?;
            let turn = reply.turn_slot.zip(threads);
            Ok(Opened {
                frames: Frames::map(file, for_frames, self.socket.try_clone()?, turn)?,
                floor_bytes: reply.floor_bytes,
                state: StateFiles {
                    blocks,
                    catalog,
                    inherited_bytes: reply.inherited_bytes,
                },
            })
        };
        map().map_err(|error| Error::System("cannot map the pager's frames", error))
    }

    /// Says that this worker ends on purpose, so that no state is kept for a successor.
    pub fn say_goodbye(&self) {
        let _ = (&self.socket).write_all(&[GOODBYE]);
    }

    /// Reserves as many of the wanted KV blocks as there is room for.
    pub fn reserve_blocks(
        &mut self,
        block_bytes: u64,
        asked: Shortage,
    ) -> Result<BlockGrant, Error> {
        let request = ReserveRequest {
            session: self.id,
            unit_bytes: block_bytes,
            units: asked.wanted as u64,
            needed_units: asked.needed as u64,
            required_units: asked.required as u64,
        };
        let reply = call(&self.runtime, CALL_DEADLINE, self.client.reserve(request))?;
        Ok(BlockGrant {
            blocks: reply.units as usize,
            can_never_fit: reply.can_never_fit,
        })
    }

    /// Changes the part of the reservation that `held` counts. False if it cannot grow that far,
    /// and is as before.
    pub fn resize(&mut self, held: &mut u64, bytes: u64) -> Result<bool, Error> {
        if bytes < *held {
            call(
                &self.runtime,
                CALL_DEADLINE,
                self.client.release(ReleaseRequest {
                    session: self.id,
                    bytes: *held - bytes,
                }),
            )?;
        } else if bytes > *held {
            let one = Shortage {
                wanted: 1,
                needed: 1,
                required: 0,
            };
            if self.reserve_blocks(bytes - *held, one)?.blocks == 0 {
                return Ok(false);
            }
        }
        *held = bytes;
        Ok(true)
    }

    /// What each candidate could have for this model. The pager then waits for a commit.
    pub fn query_devices(
        &mut self,
        candidates: &[Candidate],
        query: DeviceQuery,
    ) -> Result<Vec<DeviceMemory>, Error> {
        let mut devices: Vec<_> = candidates.iter().map(DeviceView::from).collect();
        if query != DeviceQuery::WithSurvey {
            for device in &mut devices {
                device.usable_bytes = None;
            }
        }
        let request = QueryDevicesRequest {
            session: self.id,
            devices,
            dry_run: query == DeviceQuery::DryRun,
        };
        let reply = call(
            &self.runtime,
            CALL_DEADLINE,
            self.client.query_devices(request),
        )?;
        Ok(reply.rooms.into_iter().map(DeviceMemory::from).collect())
    }

    pub fn reserve_devices(
        &mut self,
        bytes: HashMap<String, u64>,
    ) -> Result<HashMap<String, u64>, Error> {
        Ok(call(
            &self.runtime,
            CALL_DEADLINE,
            self.client.reserve_devices(DeviceReservation {
                session: self.id,
                bytes,
            }),
        )?
        .bytes)
    }

    pub fn commit_devices(&mut self, commit: DeviceCommit) -> Result<(), Error> {
        let request = CommitDevicesRequest {
            reservation: Some(DeviceReservation {
                session: self.id,
                bytes: commit.bytes,
            }),
            grown_bytes: commit.grown_bytes,
            host_layers: commit.host_layers as u32,
            host_expert_layers: commit.host_expert_layers as u32,
            is_short: commit.would_use_more,
            is_required: commit.is_required,
        };
        call(
            &self.runtime,
            CALL_DEADLINE,
            self.client.commit_devices(request),
        )?;
        Ok(())
    }

    /// Where the pager asks this worker to leave. It ends when the pager does. Call it after
    /// [`Self::open`].
    pub fn notices(&self) -> io::Result<tokio::net::UnixStream> {
        let _context = self.runtime.enter();
        tokio::net::UnixStream::from_std(self.socket.try_clone()?)
    }
}

fn call<T>(
    runtime: &Handle,
    deadline: Duration,
    call: impl Future<Output = Result<Response<T>, Status>>,
) -> Result<T, Status> {
    let late = |_| {
        Status::deadline_exceeded(format!(
            "the pager did not answer in {deadline:?}; check the disk"
        ))
    };
    let answer = async { jitllm_clock::timeout(deadline, call).await.map_err(late)? };
    progress::while_waiting(deadline, || runtime.block_on(answer)).map(Response::into_inner)
}
