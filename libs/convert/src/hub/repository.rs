//! Chooses the files of a repository that a conversion needs, and fetches them in an order that
//! finds an unusable model before its weights are downloaded.

use std::cell::Cell;
use std::fs;
use std::path::Path;

use jitllm_container::WeightType;

use super::cache::HubCache;
use super::choice::list_files;
use super::client::Client;
use super::download::{PartialFile, download};
use super::listing::{Listing, RemoteFile};
use super::staging::Staging;
use crate::checkpoint::{
    self, CONFIG, INDEX, OPTIONAL_FILES, SINGLE_FILE, TEMPLATE_FOLDER, TOKENIZER_FILES,
};
use crate::gguf::Header;
use crate::input::Input;
use crate::source_model::{ONLY_TEXT, SourceModel};
use crate::tensors::SourceTensor;
use crate::{Error, Progress, Quant, gguf, notice};

/// How much of a file is fetched to see its header. Each try that falls short takes four times as
/// much.
const FIRST_PREVIEW_BYTES: u64 = 2 << 20;
/// A checkpoint's shards share that amount, since there may be hundreds, but each gets this much.
const MIN_SHARD_PREVIEW_BYTES: u64 = 128 << 10;

pub(super) struct Repository<'a> {
    pub name: &'a str,
    pub client: Client<'a>,
    pub cache: HubCache,
    pub listing: Listing,
    pub quant: Option<Quant>,
    pub progress: &'a dyn Progress,
    /// Whether notices have been given.
    pub announced: Cell<bool>,
}

impl Repository<'_> {
    pub fn download<'f>(
        &self,
        files: impl IntoIterator<Item = &'f RemoteFile>,
        staging: &Staging,
    ) -> Result<(), Error> {
        for file in files {
            self.fetch(file, staging, None)?;
        }
        Ok(())
    }

    /// Links to the file if the hub's cache has it, and otherwise downloads it.
    fn fetch(
        &self,
        file: &RemoteFile,
        staging: &Staging,
        limit: Option<u64>,
    ) -> Result<Option<PartialFile>, Error> {
        let commit = &self.listing.commit;
        let path = staging.folder.join(&file.name);
        if let Some(cached) = self.cache.find(commit, file) {
            // Where links cannot be made, the file is downloaded after all.
            let _ = fs::create_dir_all(path.parent().unwrap_or(&path))
                .and_then(|()| std::os::unix::fs::symlink(cached, &path));
        }
        download(
            &self.client,
            self.name,
            commit,
            file,
            &staging.folder,
            limit,
            self.progress,
        )
    }

    /// Every file's header is checked before any file's weights are fetched.
    pub fn fetch_gguf(
        &self,
        name: &str,
        files: &[&RemoteFile],
        projector: Option<&RemoteFile>,
        staging: &Staging,
    ) -> Result<SourceModel, Error> {
        staging.check_room(self.missing_bytes(files, staging), 0)?;
        let mut tensors = Vec::new();
        for file in files {
            let (_, listed) = self.preview(file, staging, FIRST_PREVIEW_BYTES, gguf::preview)?;
            tensors.extend(listed.into_values());
        }
        let path = staging.folder.join(name);
        let describe = |projector: Option<&RemoteFile>| {
            let header = |file| self.preview(file, staging, FIRST_PREVIEW_BYTES, Header::of);
            let headers = files
                .iter()
                .copied()
                .map(header)
                .collect::<Result<_, _>>()?;
            gguf::describe(&path, headers, projector.map(header).transpose()?.as_ref())
        };
        let model = or_only_text(describe, projector);
        let left_out = model
            .as_ref()
            .ok()
            .filter(|model| model.spec.vision.is_none());
        let projector = projector.filter(|_| left_out.is_none());
        let warnings = left_out.map(|model| model.warnings.clone());
        let files = Vec::from_iter(files.iter().copied().chain(projector));
        self.check_before_download(model, &tensors, &files, staging)?;
        self.download(files, staging)?;
        let projector = projector.map(|file| staging.folder.join(&file.name));
        let mut model = or_only_text(
            |projector| gguf::open(&path, projector),
            projector.as_deref(),
        )?;
        // They say why a projector was not fetched.
        model.warnings = warnings.unwrap_or(model.warnings);
        Ok(model)
    }

    /// Fetches more and more of the file's start, until that holds the whole header.
    fn preview<T>(
        &self,
        file: &RemoteFile,
        staging: &Staging,
        mut limit: u64,
        read_header: fn(Input) -> Result<T, Error>,
    ) -> Result<T, Error> {
        while let Some(partial) = self.fetch(file, staging, Some(limit))? {
            match read_header(Input::open_partial(&partial.path, partial.full_size)?) {
                Err(error) if error.is_early_end() => limit = limit.saturating_mul(4),
                header => return header,
            }
        }
        read_header(Input::open(&staging.folder.join(&file.name))?)
    }

    /// What is still to be downloaded of these files.
    fn missing_bytes(&self, files: &[&RemoteFile], staging: &Staging) -> u64 {
        files
            .iter()
            .filter(|file| self.cache.find(&self.listing.commit, file).is_none())
            .map(|file| {
                file.size
                    .unwrap_or(0)
                    .saturating_sub(staging.bytes_of(&file.name))
            })
            .fold(0, u64::saturating_add)
    }

    /// Refuses a model that would not convert or not fit on the disk, and says which weights will
    /// change. `model` and `tensors` come from the headers of `files`.
    fn check_before_download(
        &self,
        model: Result<SourceModel, Error>,
        tensors: &[SourceTensor],
        files: &[&RemoteFile],
        staging: &Staging,
    ) -> Result<(), Error> {
        let forecast = || {
            let typed = |tensor| (tensor, notice::forecast_type(tensor, self.quant));
            tensors.iter().map(typed)
        };
        let model_bytes = match model {
            Ok(mut model) => {
                let plans = model.choose_types(self.quant)?;
                let sources = model.tensors.iter().map(|(_, source)| source);
                total_bytes(sources.zip(plans.iter().map(|plan| plan.ty)))
            }
            // A few settings, such as RoPE's divisors, lie among the weights.
            Err(error) if error.is_early_end() => total_bytes(forecast()),
            Err(error) => return Err(error),
        };
        staging.check_room(self.missing_bytes(files, staging), model_bytes)?;
        for line in notice::describe(forecast()) {
            self.progress.notice(&line);
            self.announced.set(true);
        }
        Ok(())
    }

    fn require(&self, file: &str) -> Result<&RemoteFile, Error> {
        self.listing.find(file).ok_or_else(|| {
            let ggufs = self.listing.names().filter(|name| name.ends_with(".gguf"));
            let fix = list_files(self.name, ggufs);
            Error::hub(self.name, format!("the repository has no {file}"), fix)
        })
    }

    /// The file, or all shards of the split model that it belongs to.
    pub fn gguf_files(&self, file: &str) -> Result<Vec<&RemoteFile>, Error> {
        gguf::shard_names(file)
            .unwrap_or_else(|| vec![file.into()])
            .iter()
            .map(|name| self.require(name))
            .collect()
    }

    /// Repositories of GGUF files often have a config.json too, so look for the weights as well.
    pub fn config_file(&self) -> Result<&RemoteFile, Error> {
        if self.listing.find(INDEX).is_none() {
            self.require(SINGLE_FILE)?;
        }
        self.require(CONFIG)
    }

    /// Each step is checked before the next, larger one is downloaded.
    pub fn fetch_checkpoint(&self, name: &str, staging: &Staging) -> Result<SourceModel, Error> {
        let settings = checkpoint::Settings::read(&staging.folder, Some(name))?;

        let find = |name| self.listing.find(name);
        let is_template =
            |file: &&RemoteFile| Path::new(&file.name).parent() == Some(Path::new(TEMPLATE_FOLDER));
        self.download(OPTIONAL_FILES.into_iter().filter_map(find), staging)?;
        self.download(self.listing.files.iter().filter(is_template), staging)?;
        self.download(TOKENIZER_FILES.into_iter().find_map(find), staging)?;
        let modules = checkpoint::Modules::read(&staging.folder)?.files();
        self.download(
            modules.iter().filter_map(|name| self.listing.find(name)),
            staging,
        )?;
        let description = settings.read_text()?;

        let names = if find(SINGLE_FILE).is_some() {
            [SINGLE_FILE.into()].into()
        } else {
            self.download(find(INDEX), staging)?;
            checkpoint::shard_names(&staging.folder)?
        };
        let shards = names
            .iter()
            .map(|name| self.require(name))
            .collect::<Result<Vec<_>, _>>()?;
        staging.check_room(self.missing_bytes(&shards, staging), 0)?;
        let limit = (FIRST_PREVIEW_BYTES / shards.len().max(1) as u64).max(MIN_SHARD_PREVIEW_BYTES);
        let mut listed = Vec::new();
        for shard in &shards {
            listed.extend(self.preview(shard, staging, limit, checkpoint::list_tensors)?);
        }
        let by_name = checkpoint::join_tensors(listed, &description.quantization()?)?;
        let tensors: Vec<_> = by_name.values().cloned().collect();
        self.check_before_download(
            description.with_tensors(by_name),
            &tensors,
            &shards,
            staging,
        )?;
        self.download(shards, staging)?;
        description.open_weights()
    }
}

/// Nobody asked for a repository's projector, so one that does not convert is only a warning.
pub(super) fn or_only_text<P>(
    open: impl Fn(Option<P>) -> Result<SourceModel, Error>,
    projector: Option<P>,
) -> Result<SourceModel, Error> {
    let has_projector = projector.is_some();
    match open(projector) {
        Err(why @ (Error::Refused { .. } | Error::Damaged { .. })) if has_projector => {
            let mut model = open(None)?;
            model
                .warnings
                .push(format!("{ONLY_TEXT}, because of this: {why}"));
            Ok(model)
        }
        opened => opened,
    }
}

fn total_bytes<'t>(tensors: impl Iterator<Item = (&'t SourceTensor, WeightType)>) -> u64 {
    tensors
        .map(|(tensor, stored)| notice::stored_bytes(tensor, stored))
        .fold(0, u64::saturating_add)
}
