//! Runs one generation of the server by its keeper's orders.

use std::future::pending;
use std::io;
use std::sync::Arc;

use jitllm_gateway::{Server, Sockets};
use serde_json::json;
use tokio::task::JoinSet;

use super::link::Link;
use super::messages::{Notice, Order};
use crate::daemon::signals::{ServerSignals, Signalled};

enum Ending {
    Retire,
    Stop,
}

pub struct Follower {
    server: Arc<Server>,
    keeper: Link<Notice, Order>,
    /// `None` in the keeper's own process, whose signals come as orders.
    signals: Option<ServerSignals>,
    /// These are counted apart, since one signal to all processes arrives both ways.
    stop_orders: u32,
    stop_signals: u32,
    /// The task in here keeps operators' changes out.
    frozen: JoinSet<()>,
    tasks: JoinSet<()>,
}

impl Follower {
    pub fn new(
        server: Arc<Server>,
        keeper: Link<Notice, Order>,
        signals: Option<ServerSignals>,
    ) -> Self {
        Self {
            server,
            keeper,
            signals,
            stop_orders: 0,
            stop_signals: 0,
            frozen: JoinSet::new(),
            tasks: JoinSet::new(),
        }
    }

    /// Serves until it is stopped, or has retired and ended its last request.
    pub async fn run(mut self, sockets: Sockets, is_activated: bool) -> io::Result<()> {
        let mut serving = self.server.start(sockets)?;
        loop {
            let ending = tokio::select! {
                ending = self.next_ending() => ending,
                () = serving.until_unused() => break,
            };
            match ending {
                Ending::Retire => {
                    serving.hand_over().await;
                    self.keeper.send(Notice::Retired);
                }
                Ending::Stop => break,
            }
        }
        if is_activated {
            // In systemd's socket, new connections can wait for the next server.
            serving.stop_accepting().await;
        }
        let next_stop = async { while let Ending::Retire = self.next_ending().await {} };
        serving.drain(next_stop).await;
        Ok(())
    }

    /// Follows all other orders meanwhile. It is safe to cancel.
    async fn next_ending(&mut self) -> Ending {
        loop {
            let stops = self.stop_orders.max(self.stop_signals);
            let signal = async {
                match &mut self.signals {
                    Some(signals) => signals.next().await,
                    None => pending().await,
                }
            };
            tokio::select! {
                order = self.keeper.receiver.recv() => match order {
                    Some(Order::Retire) => return Ending::Retire,
                    Some(order) => self.follow(&order),
                    None => return Ending::Stop,
                },
                signalled = signal => match signalled {
                    Signalled::Stop => self.stop_signals += 1,
                    Signalled::Reload => self.follow(&Order::Reload),
                },
                Some(_) = self.tasks.join_next() => {}
            }
            if self.stop_orders.max(self.stop_signals) > stops {
                return Ending::Stop;
            }
        }
    }

    fn follow(&mut self, order: &Order) {
        let server = self.server.clone();
        let keeper = self.keeper.sender.clone();
        match order {
            Order::Stop => self.stop_orders += 1,
            Order::Describe => {
                self.frozen.spawn(async move {
                    let (_frozen, inheritance) = server.freeze().await;
                    let _ = keeper.send(Notice::Described(json!(inheritance)));
                    pending().await
                });
            }
            Order::Resume => self.frozen = JoinSet::new(),
            // The result is in the log, which is all that the sender of a signal can read.
            Order::Reload => _ = self.tasks.spawn(async move { _ = server.reload().await }),
            Order::Ping => {
                self.tasks.spawn(async move {
                    server.respond().await;
                    let _ = keeper.send(Notice::Alive);
                });
            }
            Order::Start { .. } | Order::Serve | Order::Retire => {}
        }
    }
}
