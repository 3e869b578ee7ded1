//! `jitllm-cli` talks to a running server, with one module for each verb.

mod chat;
mod compare;
mod connection;
mod devices;
mod diagnose;
mod events;
mod evidence;
mod health;
mod loadtest;
mod models;
mod place;
mod reload;
mod requests;
mod stats;
mod stored_log;
mod upgrade;
mod workers;

use clap::Parser;

use crate::Program;

/// Talks to a jitllm server. Flags take one dash or two.
#[derive(Parser)]
#[command(name = "jitllm-cli", version, args_override_self = true)]
pub enum Client {
    /// Talk to a model in the terminal
    Chat(chat::Chat),
    /// List the models, or load, unload, disable or enable one
    Models(models::Manage),
    /// Show each model's counters
    Stats(stats::Show),
    /// Show each device's free memory
    Devices(devices::ListDevices),
    /// Show the models' budgets, or change them
    Place(place::Place),
    /// Show the requests that the server holds, look one up, or cancel one
    Requests(requests::Show),
    /// Make the server read its config file and templates again, and apply all of it or nothing
    Reload(reload::Reload),
    /// Start the server's binary again on the same socket, without losing a request
    Upgrade(upgrade::Upgrade),
    /// Exit with 0 if the server is ready, and otherwise say why not
    Health(health::Health),
    /// Say why latency has changed
    Diagnose(diagnose::Diagnose),
    /// Exit with 1 if a canary is worse than the stable model or revision
    Compare(compare::Compare),
    /// Put load on any OpenAI-compatible server, and report its latency
    Loadtest(loadtest::Loadtest),
}

impl Program for Client {
    fn run(self) -> anyhow::Result<()> {
        crate::runtime()?.block_on(async {
            match self {
                Self::Chat(verb) => verb.run().await,
                Self::Models(verb) => verb.run().await,
                Self::Stats(verb) => verb.run().await,
                Self::Devices(verb) => verb.run().await,
                Self::Place(verb) => verb.run().await,
                Self::Requests(verb) => verb.run().await,
                Self::Reload(verb) => verb.run().await,
                Self::Upgrade(verb) => verb.run().await,
                Self::Health(verb) => verb.run().await,
                Self::Diagnose(verb) => verb.run().await,
                Self::Compare(verb) => verb.run().await,
                Self::Loadtest(verb) => verb.run().await,
            }
        })
    }
}
