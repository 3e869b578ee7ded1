//! Checks that a model can be drafted for as its settings ask, and describes its draft model.

use std::path::Path;

use jitllm_container::ModelFile;
use jitllm_planner::{DeviceSettings, share_with_draft};
use jitllm_proto::worker::{Load, Speculate};
use jitllm_text::Tokenizer;

use super::files::PageLayout;
use crate::settings::{ModelSettings, Speculation};

/// A draft model pays only in small batches, so its steps and their buffers can be small.
const MAX_BATCH: u32 = 32;
const MAX_BATCH_TOKENS: u32 = 128;

pub struct DraftInfo {
    pub digest: String,
    pub pages: PageLayout,
    context: usize,
}

impl DraftInfo {
    /// `None` if no draft model is to run.
    pub fn read(
        speculation: &Speculation,
        model: &ModelFile,
        tokenizer: &Tokenizer,
    ) -> Result<Option<Self>, String> {
        let spec = model.spec();
        let name = model.path().display();
        if speculation.mode == Speculate::Mtp
            && spec.prediction_layer.is_none()
            && spec.pooling().is_none()
        {
            return Err(format!(
                "-speculate is mtp, but {name} has no prediction head; convert it again if its \
                 source has one, or use -speculate auto"
            ));
        }
        let Some(path) = speculation.draft_for(spec) else {
            return Ok(None);
        };
        let (file, own) = open(path).map_err(|why| format!("-draft: {why}"))?;
        let draft = path.display();
        if file.spec().pooling().is_some() {
            return Err(format!(
                "-draft {draft} makes embeddings and no text; name another model"
            ));
        }
        if let Some(id) = first_difference(tokenizer, &own) {
            let [ours, theirs] =
                [tokenizer, &own].map(|each| String::from_utf8_lossy(each.token_bytes(id)));
            return Err(format!(
                "-draft {draft} has another vocabulary than {name}: token {id} is {theirs:?} in \
                 the draft and {ours:?} in the model; choose a smaller model of the same family"
            ));
        }
        Ok(Some(Self::of(&file)))
    }

    fn of(file: &ModelFile) -> Self {
        Self {
            digest: file.digest().to_string(),
            pages: PageLayout::of(file),
            context: file.spec().context,
        }
    }

    /// Fills in the draft's part of a model's load command.
    pub fn complete(&self, load: &mut Load, devices: &DeviceSettings) {
        let Some(named) = load.draft.take() else {
            return;
        };
        load.draft = Some(Box::new(Load {
            path: named.path,
            digest: self.digest.clone(),
            context: load.context.min(self.context as u32),
            max_batch: load.max_batch.min(MAX_BATCH),
            max_batch_tokens: Some(MAX_BATCH_TOKENS),
            kv_bytes: None,
            disk_cache: None,
            fork_tokens: Vec::new(),
            maxmem_bytes: None,
            place: Some((&devices.for_draft()).into()),
            speculate: Speculate::Off.into(),
            ..load.clone()
        }));
    }
}

/// Refuses a draft model that could never be in memory together with its model.
pub fn check_draft_room(
    model: &ModelFile,
    settings: &ModelSettings,
    budget: u64,
) -> Result<(), String> {
    let path = settings.worker.speculation.draft_for(model.spec());
    // A file that does not open is reported when its vocabulary is checked.
    let Some(Ok(draft)) = path.map(ModelFile::open) else {
        return Ok(());
    };
    let mut load = settings.load_command(model.spec());
    DraftInfo::of(&draft).complete(&mut load, &settings.devices);
    let own = load.draft.as_deref().unwrap_or(&load);
    share_with_draft([(model, (&load).into()), (&draft, own.into())], budget).map(drop)
}

fn open(path: &Path) -> Result<(ModelFile, Tokenizer), String> {
    let file = ModelFile::open(path).map_err(|error| error.to_string())?;
    let text = file.read_text().map_err(|error| error.to_string())?;
    let tokenizer =
        Tokenizer::new(&text).map_err(|error| format!("{}: {error}", path.display()))?;
    Ok((file, tokenizer))
}

/// Models of one family pad their vocabularies to different sizes, which makes no difference.
fn first_difference(one: &Tokenizer, other: &Tokenizer) -> Option<u32> {
    let ids = 0..one.vocab_size().max(other.vocab_size()) as u32;
    ids.into_iter().find(|id| {
        let [a, b] = [one, other].map(|each| each.token_bytes(*id));
        let is_padding = |text: &[u8]| text.is_empty() || text == format!("[PAD{id}]").as_bytes();
        a != b && !(is_padding(a) && is_padding(b))
    })
}
