//! The flags of speculative decoding, which `serve`, `run` and `bench` share.

use std::path::{Path, PathBuf};

use clap::{Args, ValueEnum};
use jitllm_gateway::{Speculate, Speculation};

use crate::args::between;
use crate::models_folder;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Mode {
    Auto,
    Off,
    Ngram,
    Draft,
    Mtp,
}

#[derive(Args)]
pub struct SpeculationFlags {
    /// What drafts tokens, which never changes a reply. auto is n-grams, and -draft or the model's
    /// prediction head [default: auto, but off for bench]
    #[arg(long, value_name = "MODE", value_enum, ignore_case = true)]
    speculate: Option<Mode>,
    /// A smaller model with the same vocabulary, to draft for this one
    #[arg(long, value_name = "MODEL")]
    draft: Option<PathBuf>,
    /// The most tokens to draft in a step. If -speculate names one drafter, it always drafts that
    /// many [default: as many as pay]
    #[arg(long, value_name = "N", value_parser = between::<u32>(1, 64))]
    draft_tokens: Option<u32>,
}

impl SpeculationFlags {
    /// Naming a draft model or a length turns drafting on.
    pub fn mode(&self, usual: Mode) -> Result<Speculate, String> {
        let is_asked_for = self.draft.is_some() || self.draft_tokens.is_some();
        let mode = self
            .speculate
            .unwrap_or(if is_asked_for { Mode::Auto } else { usual });
        match (mode, &self.draft) {
            (Mode::Draft, None) => {
                Err("-speculate is draft, but no model is named; add -draft MODEL".into())
            }
            (Mode::Ngram | Mode::Mtp, Some(_)) => {
                Err("-draft is set, but -speculate names another drafter; use auto or draft".into())
            }
            (Mode::Auto, _) => Ok(Speculate::Auto),
            (Mode::Off, _) => Ok(Speculate::Off),
            (Mode::Ngram, _) => Ok(Speculate::Ngram),
            (Mode::Draft, _) => Ok(Speculate::Draft),
            (Mode::Mtp, _) => Ok(Speculate::Mtp),
        }
    }

    /// `folder` is where a draft model's name is looked up.
    pub fn settings(&self, usual: Mode, folder: &Path) -> Result<Speculation, String> {
        let find = |name: &PathBuf| {
            models_folder::resolve(name, folder).map_err(|why| format!("-draft: {why}"))
        };
        Ok(Speculation {
            mode: self.mode(usual)?,
            draft: self.draft.as_ref().map(find).transpose()?,
            draft_tokens: self.draft_tokens,
        })
    }
}

/// The warning for a rate that was measured on made-up prompts, if drafts helped it.
pub fn flattery(accepted: usize, generated: usize) -> Option<String> {
    (accepted > 0).then(|| {
        format!(
            "{accepted} of {generated} tokens were accepted drafts. Synthetic prompts make a model \
             loop, so real text will be slower; measure with -speculate off"
        )
    })
}
