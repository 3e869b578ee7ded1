//! Downloads what a conversion needs from a Hugging Face hub, and nothing else.

mod cache;
mod client;
mod download;
mod listing;
mod name;
mod repository;
mod settings;
mod staging;

use std::cell::Cell;
use std::path::Path;

use crate::checkpoint;
use crate::progress::WithoutNotices;
use crate::source_model::SourceModel;
use crate::{Error, Progress, Quant, Report, gguf};
use cache::HubCache;
use client::Client;
pub use client::{install_tls_provider, root_cause};
use listing::Listing;
pub(crate) use name::HubName;
use repository::Repository;
pub use settings::HubSettings;
use staging::Staging;

pub(crate) fn convert(
    name: &HubName,
    settings: &HubSettings,
    destination: &Path,
    quant: Option<Quant>,
    progress: &dyn Progress,
) -> Result<Report, Error> {
    let client = Client::new(&name.repository, settings)?;
    let cache = HubCache::of(&name.repository, settings);
    let listing = match settings.offline {
        true => Err(Error::hub(
            &name.repository,
            "HF_HUB_OFFLINE is set, and the hub's cache does not have all of it",
            "unset that",
        )),
        false => Listing::fetch(&client, &name.repository),
    };
    let listing = match listing {
        Ok(listing) => listing,
        Err(error) => {
            let Some(mut model) = cache
                .latest()
                .and_then(|folder| open_cached(name, &folder))
                .transpose()?
            else {
                return Err(error);
            };
            model.warnings.extend(
                (!settings.offline)
                    .then(|| format!("used the copy in the hub's cache, since {error}")),
            );
            return model.write(destination, quant, progress);
        }
    };
    let repository = Repository {
        name: &name.repository,
        client,
        cache,
        listing,
        quant,
        progress,
        announced: Cell::new(false),
    };
    // This comes before the staging folder is made, so that a wrong name leaves nothing behind.
    let first_files = match &name.gguf {
        Some(file) => repository.gguf_files(file)?,
        None => vec![repository.config_file()?],
    };
    let staging = Staging::open(destination, &repository.listing.commit)?;
    let model = match &name.gguf {
        Some(file) => repository
            .fetch_gguf(&first_files, &staging)
            .and_then(|()| gguf::open(&staging.folder.join(file))),
        None => repository
            .download(first_files, &staging)
            .and_then(|()| repository.fetch_checkpoint(&staging)),
    };
    let mut model = match model {
        // The model itself is unusable, so the downloads are not kept for a retry. The error names
        // the file in the repository, since the local one is about to be removed.
        Err(mut error @ (Error::Refused { .. } | Error::Tokenizer { .. })) => {
            if let Error::Refused { path, .. } | Error::Tokenizer { path, .. } = &mut error {
                let file = path
                    .strip_prefix(&staging.folder)
                    .unwrap_or(path)
                    .to_string_lossy();
                *path = Path::new(&name.repository).join(file.trim_end_matches(".part"));
            }
            staging.remove();
            return Err(error);
        }
        model => model?,
    };
    if name.gguf.is_none() {
        model.spec.name = name.model_id().into();
    }
    let mut report = match repository.announced.get() {
        true => model.write(destination, quant, &WithoutNotices(progress))?,
        false => model.write(destination, quant, progress)?,
    };
    report.warnings.extend(staging.remove());
    Ok(report)
}

/// `None` if the cache lacks the weights.
fn open_cached(name: &HubName, folder: &Path) -> Option<Result<SourceModel, Error>> {
    match &name.gguf {
        Some(file) => folder
            .join(file)
            .exists()
            .then(|| gguf::open(&folder.join(file))),
        None => checkpoint::shard_names(folder).is_ok().then(|| {
            let mut model = checkpoint::open(folder)?;
            model.spec.name = name.model_id().into();
            Ok(model)
        }),
    }
}
