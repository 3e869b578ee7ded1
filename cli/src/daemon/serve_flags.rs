//! The flags of `jitllmd serve`, and the checks of how they go together.

use std::net::{SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use jitllm_convert::{HubName, Quant};
use jitllm_sys::units::{parse_duration, parse_size};

use super::access_flags::AccessFlags;
use crate::args::{self, DEFAULT_ADDRESS, UsageError};
use crate::model_flags::ModelFlags;
use crate::models_folder::pull::parse_source;

#[derive(Args)]
pub struct ServeFlags {
    /// A TOML file of flags and [models.ID] tables; `jitllm-cli reload` and SIGHUP read it again
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// The address to listen on
    #[arg(long, default_value = DEFAULT_ADDRESS, value_parser = listen_address)]
    pub addr: SocketAddr,
    /// Each NAME.jlm here loads on first request as NAME [default: $XDG_DATA_HOME/jitllm/models]
    #[arg(long, value_name = "DIR")]
    pub models: Option<PathBuf>,
    /// Load a model before the port opens: a path, or a name under -models. Repeatable
    #[arg(long, value_name = "FILE")]
    pub load: Vec<PathBuf>,
    /// Download and convert a model once, then load it. Repeatable
    #[arg(long, value_name = "OWNER/REPO[:QUANT]")]
    pub pull: Vec<String>,
    /// The weight type for -pull: f16, q8_0, q4_0 or q4_k [default: q8_0]
    #[arg(long)]
    pub quant: Option<Quant>,
    /// The id of the single model of -load or -pull [default: the file's stem]
    #[arg(long, value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub id: Option<String>,
    /// Where the request log, changes, disabled marks and what `place` sets are kept [default:
    /// $XDG_STATE_HOME/jitllm]
    #[arg(long, value_name = "DIR")]
    pub state: Option<PathBuf>,
    /// One cap over all models' weights, KV and scratch [default: 80% of what is available]
    #[arg(long, value_name = "SIZE", value_parser = parse_size, conflicts_with = "pager")]
    pub host_mem: Option<u64>,
    /// One limit on the gateway's own memory: connections, bodies, tokenizing, images and replies
    #[arg(long, value_name = "SIZE", default_value = "1536MiB", value_parser = gateway_memory)]
    pub gateway_mem: u64,
    /// Use a separately run `jitllmd pager -socket SOCKET`
    #[arg(long, value_name = "SOCKET")]
    pub pager: Option<String>,
    /// Send each request's spans to this OTLP/HTTP collector, such as http://127.0.0.1:4318
    #[arg(long, value_name = "URL", value_parser = super::otlp::endpoint)]
    pub otlp: Option<reqwest::Url>,
    /// Time to finish held requests on SIGTERM
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = parse_duration)]
    pub drain: Duration,
    /// Send a comment or an empty event in a stream that has been silent for this long, or never with 0
    #[arg(long, value_name = "DURATION", default_value = "15s", value_parser = parse_duration)]
    pub keep_alive: Duration,
    /// Open connections; beyond it, 503
    #[arg(long, value_name = "N", default_value_t = 8192)]
    #[arg(value_parser = args::between::<u64>(1, 1 << 24))]
    pub max_connections: u64,
    #[command(flatten)]
    pub access: AccessFlags,
    #[command(flatten)]
    model: ModelFlags,
}

fn gateway_memory(text: &str) -> Result<u64, String> {
    match parse_size(text)? {
        bytes if bytes < 128 << 20 => Err("the gateway needs more; give 128MiB at least".into()),
        bytes => Ok(bytes),
    }
}

fn listen_address(text: &str) -> Result<SocketAddr, String> {
    let text = if text.starts_with(':') {
        format!("0.0.0.0{text}")
    } else {
        text.to_owned()
    };
    let addresses = text
        .to_socket_addrs()
        .map_err(|error| format!("{error}; write HOST:PORT, such as {DEFAULT_ADDRESS}"))?;
    addresses
        .min_by_key(SocketAddr::is_ipv6)
        .ok_or_else(|| "that host has no address".into())
}

impl ServeFlags {
    pub fn check_usage(&self) -> Result<(), UsageError> {
        self.model.check_usage().map_err(UsageError)?;
        if self.id.is_some() && self.load.len() + self.pull.len() != 1 {
            return Err(UsageError(
                "-id names one model; give exactly one -load or -pull with it".into(),
            ));
        }
        if self.quant.is_some() && self.pull.is_empty() {
            return Err(UsageError(
                "-quant is for -pull; give one, or leave -quant out".into(),
            ));
        }
        self.access.check_usage(self.addr).map_err(UsageError)
    }

    /// What `-pull` names.
    pub fn sources(&self) -> Result<Vec<HubName>, UsageError> {
        let parse = |typed: &String| {
            parse_source(typed).map_err(|why| UsageError(format!("-pull {typed}: {why}")))
        };
        self.pull.iter().map(parse).collect()
    }

    /// The first flag that differs, of those that only a restart can change.
    pub fn flag_needing_restart(&self, other: &Self) -> Option<&'static str> {
        let differences = [
            ("addr", self.addr != other.addr),
            ("no-auth", self.access.no_auth != other.access.no_auth),
            ("keep-alive", self.keep_alive != other.keep_alive),
            (
                "max-connections",
                self.max_connections != other.max_connections,
            ),
            ("pull", self.pull != other.pull),
            ("quant", self.quant != other.quant),
            ("state", self.state != other.state),
            ("host-mem", self.host_mem != other.host_mem),
            ("gateway-mem", self.gateway_mem != other.gateway_mem),
            ("pager", self.pager != other.pager),
            ("otlp", self.otlp != other.otlp),
            ("drain", self.drain != other.drain),
        ];
        differences
            .into_iter()
            .find(|(_, differs)| *differs)
            .map(|(name, _)| name)
    }
}
