//! Downloads what a conversion needs from a Hugging Face hub, and nothing else.

mod cache;
mod choice;
mod client;
mod download;
mod listing;
mod name;
mod repository;
mod retry_after;
mod settings;
mod staging;

use std::cell::Cell;
use std::path::Path;

use jitllm_sys::units::size;

use crate::checkpoint;
use crate::progress::WithoutNotices;
use crate::source_model::SourceModel;
use crate::{Error, Progress, Report, gguf};
use cache::HubCache;
pub(crate) use choice::Wanted;
use choice::{Choice, choose};
use client::Client;
pub use client::{install_tls_provider, root_cause};
use listing::Listing;
pub use name::HubName;
use repository::{Repository, or_only_text};
pub use settings::HubSettings;
use staging::Staging;

pub(crate) fn convert(
    name: &HubName,
    settings: &HubSettings,
    destination: &Path,
    wanted: Wanted,
    progress: &dyn Progress,
) -> Result<Report, Error> {
    let client = Client::new(&name.repository, settings, progress)?;
    let cache = HubCache::of(&name.repository, settings);
    let listing = match settings.offline {
        true => Err(Error::hub(
            &name.repository,
            "HF_HUB_OFFLINE is set, and the hub's cache does not have all of it",
            "unset that",
        )),
        false => Listing::fetch(&client, name),
    };
    let listing = match listing {
        Ok(listing) => listing,
        Err(error) => {
            let Some((model, choice)) = open_cached(name, &cache, wanted) else {
                return Err(error);
            };
            let mut model = model?;
            model.warnings.extend(
                (!settings.offline)
                    .then(|| format!("used the copy in the hub's cache, since {error}")),
            );
            return model.write(destination, choice.quant, progress);
        }
    };
    let choice = choose(name, &Vec::from_iter(listing.names()), wanted)?;
    let repository = Repository {
        name: &name.repository,
        client,
        cache,
        listing,
        quant: choice.quant,
        progress,
        announced: Cell::new(false),
    };
    // This comes before the staging folder is made, so that a wrong name leaves nothing behind.
    let first_files = match &choice.gguf {
        Some(file) => repository.gguf_files(file)?,
        None => vec![repository.config_file()?],
    };
    let staging = Staging::open(destination, &repository.listing.commit)?;
    let resumed_bytes = staging.bytes();
    if resumed_bytes > 0 {
        let line = format!("resuming, with {} already downloaded", size(resumed_bytes));
        progress.notice(&line);
    }
    let model = match &choice.gguf {
        Some(file) => {
            let projector = choice.projector.as_ref();
            let projector = projector.and_then(|name| repository.listing.find(name));
            repository.fetch_gguf(file, &first_files, projector, &staging)
        }
        None => repository
            .download(first_files, &staging)
            .and_then(|()| repository.fetch_checkpoint(name.repo(), &staging)),
    };
    let model = match model {
        Ok(model) => model,
        Err(mut error) => {
            match &mut error {
                // The model itself is unusable, so the downloads are not kept for a retry. The
                // error names the file in the repository, since the local one is about to go.
                Error::Refused { path, .. }
                | Error::Damaged { path, .. }
                | Error::Tokenizer { path, .. } => {
                    let file = path
                        .strip_prefix(&staging.folder)
                        .unwrap_or(path)
                        .to_string_lossy();
                    *path = Path::new(&name.repository).join(file.trim_end_matches(".part"));
                    staging.remove();
                }
                Error::NoRoom { .. } if resumed_bytes == 0 => _ = staging.remove(),
                _ => {}
            }
            return Err(error);
        }
    };
    let mut report = match repository.announced.get() {
        true => model.write(destination, choice.quant, &WithoutNotices(progress))?,
        false => model.write(destination, choice.quant, progress)?,
    };
    report.warnings.extend(staging.remove());
    Ok(report)
}

/// `None` if the cache lacks the weights.
fn open_cached(
    name: &HubName,
    cache: &HubCache,
    wanted: Wanted,
) -> Option<(Result<SourceModel, Error>, Choice)> {
    let folder = cache.snapshot(&name.revision)?;
    let files = cache::file_names(&folder);
    let files: Vec<_> = files.iter().map(String::as_str).collect();
    let choice = choose(name, &files, wanted).ok()?;
    let model = match &choice.gguf {
        Some(file) => folder.join(file).exists().then(|| {
            let projector = choice.projector.as_ref().map(|name| folder.join(name));
            let open = |projector| gguf::open(&folder.join(file), projector);
            or_only_text(open, projector.as_deref())
        }),
        None => checkpoint::shard_names(&folder)
            .is_ok()
            .then(|| checkpoint::open(&folder, Some(name.repo()))),
    };
    Some((model?, choice))
}
