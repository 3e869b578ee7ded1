//! The pager daemon: the only reader of weights, and the only accountant of memory.

mod ledger;
mod listener;
mod service;
mod source;
mod store;
mod table;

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
    /// `address` is a path or `@NAME`.
    pub fn bind(address: &str, budget_bytes: u64) -> io::Result<Self> {
        jitllm_sys::control::Segment::remove_orphans();
        // Clients wait for the gRPC socket, so it comes last.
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
                tokio::spawn(service.clone().hold_session(socket?));
            }
            Ok(())
        };
        tokio::select! {
            result = grpc => result.map_err(io::Error::other),
            result = accept => result,
            never = service.keep_settling() => never,
        }
    }
}
