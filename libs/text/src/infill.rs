//! Builds the prompt with which a model fills in the middle of a file.

use std::collections::HashMap;

use crate::error::Error;
use crate::tokenizer::{EncodeOptions, Tokenizer};

/// The tokens before the prefix, the suffix and the middle, as each family spells them.
const SPELLINGS: [[&str; 3]; 7] = [
    ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"],
    ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"],
    ["<fim-prefix>", "<fim-suffix>", "<fim-middle>"],
    ["<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"],
    ["<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"],
    ["<PRE>", "<SUF>", "<MID>"],
    ["▁<PRE>", "▁<SUF>", "▁<MID>"],
];
/// Mistral's models read the suffix first, and then go on from the prefix.
const MISTRAL: [&str; 2] = ["[PREFIX]", "[SUFFIX]"];
const REPOSITORY: [&str; 3] = ["<|repo_name|>", "<repo_name>", "<reponame>"];
const FILE_SEPARATOR: [&str; 3] = ["<|file_sep|>", "<file_sep>", "<|file_separator|>"];
const LONGEST_SPELLING: usize = 24;

#[derive(Default)]
pub struct Infill {
    pub prefix: String,
    pub suffix: String,
    /// The name and the text of each other file that the model should see.
    pub files: Vec<(String, String)>,
}

impl Infill {
    pub fn texts(&self) -> Vec<&str> {
        let files = self.files.iter().flat_map(|(name, text)| [name, text]);
        let all = [&self.prefix, &self.suffix].into_iter().chain(files);
        all.map(String::as_str).collect()
    }

    pub fn bytes(&self) -> usize {
        self.texts().into_iter().map(str::len).sum()
    }
}

pub struct InfillFormat {
    prefix: u32,
    suffix: u32,
    /// Without it, the suffix comes first.
    middle: Option<u32>,
    repository: Option<u32>,
    file_separator: Option<u32>,
}

impl InfillFormat {
    /// `None` if the vocabulary has no tokens for it.
    pub fn of(tokenizer: &Tokenizer) -> Option<Self> {
        let tags: HashMap<_, _> = (0..tokenizer.vocab_size() as u32)
            .map(|id| (tokenizer.token_bytes(id).trim_ascii_start(), id))
            .filter(|(text, _)| text.len() <= LONGEST_SPELLING)
            .filter(|(text, _)| text.ends_with(b">") || text.ends_with(b"]"))
            .collect();
        let id = |text: &str| tags.get(text.as_bytes()).copied();
        let in_order = |[prefix, suffix, middle]: [&str; 3]| {
            Some((id(prefix)?, id(suffix)?, Some(id(middle)?)))
        };
        let suffix_first = || Some((id(MISTRAL[0])?, id(MISTRAL[1])?, None));
        let found = SPELLINGS.into_iter().find_map(in_order);
        let (prefix, suffix, middle) = found.or_else(suffix_first)?;
        Some(Self {
            prefix,
            suffix,
            middle,
            repository: REPOSITORY.into_iter().find_map(id),
            file_separator: FILE_SEPARATOR.into_iter().find_map(id),
        })
    }

    /// A control token's text in the files stays text.
    pub fn encode(&self, infill: &Infill, tokenizer: &Tokenizer) -> Result<Vec<u32>, Error> {
        let mut parts = Vec::new();
        let mut prefix = String::new();
        match self.file_separator.filter(|_| !infill.files.is_empty()) {
            Some(separator) => {
                parts.extend(self.repository.map(|id| (id, "project\n".to_owned())));
                for (name, text) in &infill.files {
                    parts.push((separator, format!("{name}\n{text}")));
                }
                parts.push((separator, "file\n".into()));
            }
            None => prefix.extend(infill.files.iter().flat_map(|(_, text)| [text, "\n\n"])),
        }
        let prefix = (self.prefix, prefix + &infill.prefix);
        let suffix = (self.suffix, infill.suffix.clone());
        match self.middle {
            Some(middle) => parts.extend([prefix, suffix, (middle, String::new())]),
            None => parts.extend([suffix, prefix]),
        }
        let mut tokens = Vec::from_iter(tokenizer.opening_token());
        for (marker, text) in parts {
            tokens.push(marker);
            tokens.extend(tokenizer.encode(&text, EncodeOptions::default())?);
        }
        Ok(tokens)
    }
}
