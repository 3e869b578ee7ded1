//! Downloads what a conversion needs from a Hugging Face hub, and nothing else.

mod cache;
mod client;
mod download;
mod listing;
mod name;
mod settings;
mod staging;

use std::path::{Path, PathBuf};

use crate::checkpoint::{
    self, CONFIG, INDEX, OPTIONAL_FILES, SINGLE_FILE, TEMPLATE_FOLDER, TOKENIZER_JSON,
    TOKENIZER_MODEL, WORD_LIST,
};
use crate::source_model::SourceModel;
use crate::{Error, Progress, Quant, Report, gguf};
use cache::Cache;
use client::Client;
pub use client::{install_tls_provider, root_cause};
use listing::{Listing, RemoteFile};
pub(crate) use name::HubName;
pub use settings::HubSettings;
use staging::Staging;

/// How much of a GGUF is fetched to see its header. Each try that falls short takes four times as much.
const FIRST_PREVIEW_BYTES: u64 = 2 << 20;

pub(crate) fn convert(
    name: &HubName,
    settings: &HubSettings,
    destination: &Path,
    quant: Option<Quant>,
    progress: &dyn Progress,
) -> Result<Report, Error> {
    let client = Client::new(&name.repository, settings)?;
    let cache = Cache::of(&name.repository, settings);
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
        progress,
    };
    // Before the staging folder exists, so that a wrong name leaves nothing behind.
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
        // No retry can succeed, so there is nothing to resume.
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
    let mut report = model.write(destination, quant, progress)?;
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

struct Repository<'a> {
    name: &'a str,
    client: Client<'a>,
    cache: Cache,
    listing: Listing,
    progress: &'a dyn Progress,
}

impl Repository<'_> {
    fn download<'f>(
        &self,
        files: impl IntoIterator<Item = &'f RemoteFile>,
        staging: &Staging,
    ) -> Result<(), Error> {
        files
            .into_iter()
            .try_for_each(|file| self.fetch(file, staging, None).map(drop))
    }

    fn fetch(
        &self,
        file: &RemoteFile,
        staging: &Staging,
        limit: Option<u64>,
    ) -> Result<Option<(PathBuf, u64)>, Error> {
        let commit = &self.listing.commit;
        let path = staging.folder.join(&file.name);
        if let Some(cached) = self.cache.find(commit, file) {
            // Where links cannot be made, the file is downloaded after all.
            let _ = std::fs::create_dir_all(path.parent().unwrap_or(&path))
                .and_then(|()| std::os::unix::fs::symlink(cached, &path));
        }
        download::download(
            &self.client,
            (self.name, commit),
            file,
            &staging.folder,
            limit,
            self.progress,
        )
    }

    /// Every file's header is checked before any file's weights are fetched.
    fn fetch_gguf(&self, files: &[&RemoteFile], staging: &Staging) -> Result<(), Error> {
        for file in files {
            let mut limit = FIRST_PREVIEW_BYTES;
            loop {
                let path = staging.folder.join(&file.name);
                let whole = || {
                    path.metadata()
                        .map(|found| (path.clone(), found.len()))
                        .map_err(|e| Error::read(&path, e))
                };
                let (start, len) = self
                    .fetch(file, staging, Some(limit))?
                    .map_or_else(whole, Ok)?;
                if gguf::preview(&start, len)? || start == path {
                    break;
                }
                limit = limit.saturating_mul(4);
            }
        }
        self.download(files.iter().copied(), staging)
    }

    fn require(&self, file: &str) -> Result<&RemoteFile, Error> {
        self.listing.find(file).ok_or_else(|| {
            let ggufs = self
                .listing
                .files
                .iter()
                .map(|file| &*file.name)
                .filter(|name| name.ends_with(".gguf"));
            let fix = match ggufs.take(30).collect::<Vec<_>>().join(", ") {
                ggufs if ggufs.is_empty() => {
                    "choose a repository with a safetensors checkpoint or GGUF files".into()
                }
                ggufs => format!("name one of its GGUF files as {}/FILE: {ggufs}", self.name),
            };
            Error::hub(self.name, format!("the repository has no {file}"), fix)
        })
    }

    fn gguf_files(&self, file: &str) -> Result<Vec<&RemoteFile>, Error> {
        gguf::shard_names(file)
            .unwrap_or_else(|| vec![file.into()])
            .iter()
            .map(|name| self.require(name))
            .collect()
    }

    /// Repositories of GGUF files often have a config.json too, so look for the weights as well.
    fn config_file(&self) -> Result<&RemoteFile, Error> {
        if self.listing.find(INDEX).is_none() {
            self.require(SINGLE_FILE)?;
        }
        self.require(CONFIG)
    }

    /// Each step is checked before the next, larger one is downloaded.
    fn fetch_checkpoint(&self, staging: &Staging) -> Result<SourceModel, Error> {
        let settings = checkpoint::Settings::read(&staging.folder)?;

        let find = |name| self.listing.find(name);
        let is_template =
            |file: &&RemoteFile| Path::new(&file.name).parent() == Some(Path::new(TEMPLATE_FOLDER));
        self.download(OPTIONAL_FILES.into_iter().filter_map(find), staging)?;
        self.download(self.listing.files.iter().filter(is_template), staging)?;
        self.download(
            find(TOKENIZER_JSON)
                .or(find(TOKENIZER_MODEL))
                .or(find(WORD_LIST)),
            staging,
        )?;
        self.download(
            checkpoint::pooling_file(&staging.folder)?.and_then(|name| self.listing.find(&name)),
            staging,
        )?;
        let description = settings.read_text()?;

        self.download(find(SINGLE_FILE).or(find(INDEX)), staging)?;
        let shards = checkpoint::shard_names(&staging.folder)?;
        self.download(
            shards
                .iter()
                .map(|name| self.require(name))
                .collect::<Result<Vec<_>, _>>()?,
            staging,
        )?;
        description.open_weights()
    }
}
