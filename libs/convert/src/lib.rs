//! Converts GGUF files, transformers checkpoints and hub repositories to `.jlm`.
//!
//! Each format's reader describes its source as a `SourceModel`, without touching the weights.
//! Only when all of that is accepted are they streamed to the destination.

mod checkpoint;
mod computed;
mod config;
mod destination;
mod end_tokens;
mod error;
mod family;
mod gguf;
mod gguf_keys;
mod hub;
mod input;
mod location;
mod notice;
mod pooled;
mod prediction;
mod progress;
mod published;
mod quant;
mod rearrange;
mod rename;
mod rope;
mod sliding_window;
mod source_model;
mod tensors;
mod vision;
mod word_piece;

use std::path::Path;

use jitllm_container::TextSpec;
use jitllm_model::ModelSpec;

pub use destination::work_paths;
pub use error::Error;
use hub::Wanted;
pub use hub::{HubName, HubSettings, install_tls_provider, root_cause};
use location::Location;
pub use progress::Progress;
pub use quant::Quant;

/// What a conversion wrote.
#[derive(Debug)]
pub struct Report {
    pub spec: ModelSpec,
    /// The size of the `.jlm` file.
    pub bytes: u64,
    /// Which weights got another type than they were published in. See [`Progress::notice`].
    pub notices: Vec<String>,
    pub warnings: Vec<String>,
}

/// Converts a GGUF file, a checkpoint folder, or a [`HubName`]. An existing path wins.
///
/// This blocks, so async code must call it on a thread of its own.
pub fn convert(
    source: &str,
    destination: &Path,
    quant: Option<Quant>,
    progress: &dyn Progress,
) -> Result<Report, Error> {
    convert_with(
        source,
        destination,
        quant,
        progress,
        &HubSettings::from_environment(),
    )
}

/// [`convert`], with the hub chosen by the caller instead of the environment.
pub fn convert_with(
    source: &str,
    destination: &Path,
    quant: Option<Quant>,
    progress: &dyn Progress,
    hub: &HubSettings,
) -> Result<Report, Error> {
    let source = Location::resolve(source, &hub.endpoint)?;
    destination::check_writable(destination)?;
    match source {
        Location::Gguf(path) => gguf::open(&path, None)?.write(destination, quant, progress),
        Location::Checkpoint(folder) => {
            checkpoint::open(&folder, None)?.write(destination, quant, progress)
        }
        Location::Hub(name) => {
            let wanted = Wanted {
                quant,
                has_default: false,
            };
            hub::convert(&name, hub, destination, wanted, progress)
        }
    }
}

/// Converts a GGUF file together with the file that holds its vision tower.
pub fn convert_with_projector(
    source: &str,
    projector: &Path,
    destination: &Path,
    quant: Option<Quant>,
    progress: &dyn Progress,
) -> Result<Report, Error> {
    let endpoint = HubSettings::from_environment().endpoint;
    let Location::Gguf(path) = Location::resolve(source, &endpoint)? else {
        return Err(Error::refused(
            Path::new(source),
            "-mmproj is only for a GGUF file on this machine",
            "leave it out, since a checkpoint or a repository brings its own vision tower",
        ));
    };
    destination::check_writable(destination)?;
    gguf::open(&path, Some(projector))?.write(destination, quant, progress)
}

/// Converts a model from the hub. Unlike in [`convert`], a name without a quant gets the usual
/// one: Q8_0 from a checkpoint, and Q4_K_M among GGUF files.
pub fn pull(
    name: &HubName,
    destination: &Path,
    quant: Option<Quant>,
    progress: &dyn Progress,
    hub: &HubSettings,
) -> Result<Report, Error> {
    destination::check_writable(destination)?;
    let wanted = Wanted {
        quant,
        has_default: true,
    };
    hub::convert(name, hub, destination, wanted, progress)
}

/// Reads only a GGUF's vocabulary and templates, whatever its architecture and weights.
pub fn read_gguf_text(path: &Path) -> Result<TextSpec, Error> {
    gguf::read_text(path)
}

/// Parses a name, or an address at Hugging Face or at `HF_ENDPOINT`.
pub fn hub_name(source: &str) -> Option<HubName> {
    HubName::parse(source, &HubSettings::from_environment().endpoint)
}

/// The model id of a hub source. `None` if it is not a hub name.
pub fn repository_name(source: &str) -> Option<String> {
    hub_name(source).map(|name| name.model_id())
}
