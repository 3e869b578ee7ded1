//! A checkpoint's vocabulary, and what transformers puts around a prompt.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use jitllm_container::{TokenKind, Vocabulary};
use serde::Deserialize;
use serde_json::Value;

use super::sentencepiece::SentencePieceModel;
use super::tekken;
use crate::config::json::{self, Json};
use crate::{Error, input, word_piece};

const TOKENIZER_JSON: &str = "tokenizer.json";
const TOKENIZER_MODEL: &str = "tokenizer.model";
pub(super) const TEKKEN: &str = "tekken.json";
const WORD_LIST: &str = "vocab.txt";
/// The first of these that a checkpoint has is read.
pub(crate) const TOKENIZER_FILES: [&str; 4] = [TOKENIZER_JSON, TOKENIZER_MODEL, TEKKEN, WORD_LIST];
pub(super) const ADDED_TOKENS: &str = "added_tokens.json";

pub(super) struct TokenizerFile {
    pub path: PathBuf,
    pub vocabulary: Vocabulary,
    pub ids: HashMap<String, u32>,
    /// The number of tokens before any were added.
    pub base_len: usize,
    pub framing: Framing,
    pub eat_spaces: Vec<u32>,
    /// The end token that this kind of file implies, so that no other file has to name it.
    pub usual_eos: Option<&'static str>,
}

/// The tokens that surround a raw prompt.
#[derive(Default)]
pub(super) struct Framing {
    pub leading: Vec<String>,
    /// A name that is no token stands for the end token.
    pub trailing: Option<String>,
}

#[derive(Deserialize)]
struct Outline {
    model: ModelOutline,
    #[serde(default)]
    added_tokens: Vec<AddedToken>,
    #[serde(default)]
    post_processor: Value,
}

#[derive(Deserialize)]
struct ModelOutline {
    vocab: Tokens,
}

#[derive(Deserialize)]
#[serde(
    untagged,
    expecting = "expected a vocabulary of tokens with ids or with scores"
)]
enum Tokens {
    Numbered(HashMap<String, u32>),
    Scored(Vec<(String, f64)>),
}

#[derive(Deserialize)]
struct AddedToken {
    #[serde(default)]
    id: u32,
    content: String,
    #[serde(default)]
    special: bool,
    #[serde(default)]
    rstrip: bool,
}

impl TokenizerFile {
    /// `config` is tokenizer_config.json, and `bos` the token that it names.
    pub fn read(folder: &Path, config: &Json, bos: Option<&str>) -> Result<Self, Error> {
        let by_flags = || -> Result<Framing, Error> {
            let add_bos = config.get("add_bos_token")?.unwrap_or(true);
            let leading = add_bos
                .then(|| bos.unwrap_or("<s>").to_owned())
                .into_iter()
                .collect();
            Ok(Framing {
                leading,
                trailing: (config.get("add_eos_token")? == Some(true)).then(String::new),
            })
        };
        if folder.join(TOKENIZER_JSON).exists() {
            let mut file = Self::of_json(
                folder.join(TOKENIZER_JSON),
                input::read_text(&folder.join(TOKENIZER_JSON))?,
            )?;
            // Llama's class rebuilds the post-processor from the flags. The generic ones ignore the
            // flags.
            if config
                .get::<String>("tokenizer_class")?
                .is_some_and(|class| class.starts_with("LlamaTokenizer"))
            {
                file.framing = by_flags()?;
            }
            Ok(file)
        } else if folder.join(TOKENIZER_MODEL).exists() {
            Self::read_sentencepiece(folder, config, by_flags()?)
        } else if folder.join(TEKKEN).exists() {
            let text = tekken::tokenizer_json(&folder.join(TEKKEN))?;
            Ok(Self {
                framing: by_flags()?,
                usual_eos: Some("</s>"),
                ..Self::of_json(folder.join(TEKKEN), text)?
            })
        } else if folder.join(WORD_LIST).exists() {
            let words = input::read_text(&folder.join(WORD_LIST))?;
            let words = words
                .lines()
                .map(|word| (word.to_owned(), word_piece::MARKERS.contains(&word)));
            let lowercase = config.get("do_lower_case")?.unwrap_or(true);
            let strip_accents = config.get("strip_accents")?;
            let file = Self::of_json(
                folder.join(WORD_LIST),
                word_piece::tokenizer_json(words, lowercase, strip_accents),
            )?;
            Ok(Self {
                framing: Framing {
                    leading: vec!["[CLS]".into()],
                    trailing: Some("[SEP]".into()),
                },
                ..file
            })
        } else {
            let cause =
                format!("it has neither {TOKENIZER_JSON} nor {TOKENIZER_MODEL} nor {TEKKEN}");
            Err(Error::refused(
                folder,
                cause,
                "add the tokenizer of the model that it was trained from",
            ))
        }
    }

    fn of_json(path: PathBuf, text: String) -> Result<Self, Error> {
        let outline: Outline = json::parse(&path, text.as_bytes())?;
        let mut ids = match outline.model.vocab {
            Tokens::Numbered(ids) => ids,
            Tokens::Scored(tokens) => tokens
                .into_iter()
                .map(|(token, _)| token)
                .zip(0..)
                .collect(),
        };
        let base_len = ids.values().max().map_or(0, |id| *id as usize + 1);
        ids.extend(
            outline
                .added_tokens
                .into_iter()
                .map(|token| (token.content, token.id)),
        );
        let mut framing = Framing::default();
        framing.add(&outline.post_processor);
        Ok(Self {
            path,
            vocabulary: Vocabulary::TokenizerJson(text),
            ids,
            base_len,
            framing,
            eat_spaces: Vec::new(),
            usual_eos: None,
        })
    }

    fn read_sentencepiece(folder: &Path, config: &Json, framing: Framing) -> Result<Self, Error> {
        let path = folder.join(TOKENIZER_MODEL);
        let SentencePieceModel {
            mut tokens,
            mut kinds,
            mut scores,
            add_space_prefix,
            ..
        } = SentencePieceModel::read(&path)?;
        let base_len = tokens.len();
        let mut eat_spaces = Vec::new();
        for (
            id,
            AddedToken {
                content,
                special,
                rstrip,
                ..
            },
        ) in added_tokens(folder, config)?
        {
            eat_spaces.extend(rstrip.then_some(id as u32));
            let kind = if special {
                TokenKind::Control
            } else {
                TokenKind::UserDefined
            };
            if id == tokens.len() {
                tokens.push(content);
                kinds.push(kind);
                scores.push(0.0);
            } else if id > tokens.len() {
                return Err(Error::damaged(
                    &config.path,
                    format!("the added token {content:?} leaves a gap in the ids"),
                ));
            } else if !matches!(kinds[id], TokenKind::Unknown | TokenKind::Control)
                || tokens[id] != content
            {
                tokens[id] = content;
                kinds[id] = kind;
            }
        }
        let ids = tokens.iter().cloned().zip(0..).collect();
        let add_space_prefix = config.get("add_prefix_space")?.unwrap_or(add_space_prefix);
        let vocabulary = Vocabulary::SentencePiece {
            tokens,
            kinds,
            scores,
            add_space_prefix,
        };
        Ok(Self {
            path,
            vocabulary,
            ids,
            base_len,
            framing,
            eat_spaces,
            usual_eos: None,
        })
    }
}

fn added_tokens(folder: &Path, config: &Json) -> Result<BTreeMap<usize, AddedToken>, Error> {
    if let Some(tokens) = config.get("added_tokens_decoder")? {
        return Ok(tokens);
    }
    // The older file does not say which are special. Taking all to be keeps a client from writing
    // them.
    let file = Json::read_optional(&folder.join(ADDED_TOKENS))?;
    let entry = |content: &String| {
        let id: u32 = file.require(content)?;
        Ok((
            id as usize,
            AddedToken {
                id,
                content: content.clone(),
                special: true,
                rstrip: false,
            },
        ))
    };
    file.fields.keys().map(entry).collect()
}

impl Framing {
    fn add(&mut self, processor: &Value) {
        let list = |key: &str| processor[key].as_array().into_iter().flatten();
        list("processors").for_each(|inner| self.add(inner));
        let special = |piece: &Value| piece["SpecialToken"]["id"].as_str().map(str::to_owned);
        self.leading.splice(..0, list("single").map_while(special));
        // BERT's and RoBERTa's own processors name the two tokens.
        let [opening, closing] =
            ["cls", "sep"].map(|key| processor[key][0].as_str().map(str::to_owned));
        self.leading.extend(opening);
        self.trailing = list("single")
            .last()
            .and_then(special)
            .or(closing)
            .or(self.trailing.take());
    }
}
