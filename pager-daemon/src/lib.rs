//! The pager daemon, which is the only process that reads weights and that accounts for memory.
//!
//! A model's weights are stored in *pages*, and are read in *units* of one page or one expert. A
//! *frame* is the shared memory that holds one unit. Each connected worker is a *session*.

mod frame_store;
mod frame_table;
mod ledger;
mod listener;
mod rpc;
mod service;
mod weight_file;
mod weight_source;

use std::io;
use std::sync::Arc;

use jitllm_proto::pager::{frames_address, pager_server::PagerServer};
use listener::Listener;
use service::Service;
use tokio_stream::StreamExt;

/// A pager that is listening.
pub struct Pager {
    calls: Listener,
    sessions: Listener,
    service: Arc<Service>,
}

impl Pager {
    /// Listens on `address`, which is a path or `@NAME`.
    pub fn bind(address: &str, budget_bytes: u64) -> io::Result<Self> {
        jitllm_sys::shared_atomics::SharedAtomics::remove_orphans();
        // Clients take the gRPC socket as the sign that the pager is ready, so it is bound last.
        let sessions = Listener::bind(&frames_address(address))?;
        Ok(Self {
            sessions,
            calls: Listener::bind(address)?,
            service: Arc::new(Service::new(budget_bytes)?),
        })
    }

    /// Serves until this future is dropped, which removes the sockets.
    pub async fn serve(self) -> io::Result<()> {
        let Self {
            calls,
            mut sessions,
            service,
        } = self;
        let grpc = tonic::transport::Server::builder()
            .serve_with_incoming(PagerServer::from_arc(service.clone()), calls);
        let accept = async {
            while let Some(socket) = sessions.next().await {
                tokio::spawn(service.clone().run_session(socket?));
            }
            Ok(())
        };
        tokio::select! {
            result = grpc => result.map_err(io::Error::other),
            result = accept => result,
            never = service.keep_reconciling() => never,
        }
    }
}

/// The parts that the simulator drives.
pub mod parts {
    pub use crate::ledger::{Ledger, ModelNeeds, SessionId};
    pub use crate::weight_file::WeightFile;
}
