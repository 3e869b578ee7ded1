//! Downloads what a conversion needs from a Hugging Face hub, and nothing else.

mod client;
mod download;
mod listing;
mod name;
mod settings;
mod staging;

use std::path::Path;

use crate::checkpoint::{
    self, CONFIG, INDEX, OPTIONAL_FILES, SINGLE_FILE, TEMPLATE_FOLDER, TOKENIZER_JSON, TOKENIZER_MODEL,
};
use crate::source_model::SourceModel;
use crate::{Error, Progress, Quant, Report, gguf};
use client::Client;
pub use client::{install_tls_provider, root_cause};
use listing::{Listing, RemoteFile};
pub(crate) use name::HubName;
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
    let listing = Listing::fetch(&client, &name.repository)?;
    let repository = Repository { name: &name.repository, client, listing, progress };
    // Before the staging folder exists, so that a wrong name leaves nothing behind.
    let first_files = match &name.gguf {
        Some(file) => repository.gguf_files(file)?,
        None => vec![repository.config_file()?],
    };
    let staging = Staging::open(destination, &repository.listing.commit)?;
    repository.download(first_files, &staging)?;
    let model = match &name.gguf {
        Some(file) => gguf::open(&staging.folder.join(file)),
        None => repository.fetch_checkpoint(&staging),
    };
    let mut model = match model {
        // No retry can succeed, so there is nothing to resume.
        Err(Error::Refused { path, cause, fix }) => {
            let file = path.strip_prefix(&staging.folder).unwrap_or(&path);
            let path = Path::new(&name.repository).iter().chain(file).collect();
            staging.remove();
            return Err(Error::Refused { path, cause, fix });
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

struct Repository<'a> {
    name: &'a str,
    client: Client<'a>,
    listing: Listing,
    progress: &'a dyn Progress,
}

impl Repository<'_> {
    fn download<'f>(
        &self,
        files: impl IntoIterator<Item = &'f RemoteFile>,
        staging: &Staging,
    ) -> Result<(), Error> {
        files.into_iter().try_for_each(|file| {
            download::download(
                &self.client,
                self.name,
                &self.listing.commit,
                file,
                &staging.folder,
                self.progress,
            )
        })
    }

    fn require(&self, file: &str) -> Result<&RemoteFile, Error> {
        self.listing.find(file).ok_or_else(|| {
            let ggufs =
                self.listing.files.iter().map(|file| &*file.name).filter(|name| name.ends_with(".gguf"));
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
        self.download(find(TOKENIZER_JSON).or(find(TOKENIZER_MODEL)), staging)?;
        let description = settings.read_text()?;

        self.download(find(SINGLE_FILE).or(find(INDEX)), staging)?;
        let shards = checkpoint::shard_names(&staging.folder)?;
        self.download(shards.iter().map(|name| self.require(name)).collect::<Result<Vec<_>, _>>()?, staging)?;
        description.open_weights()
    }
}
