//! Gathers special tokens, templates and sampling settings from a checkpoint's small files.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use jitllm_container::TextSpec;
use jitllm_model::ModelSpec;
use serde::Deserialize;

use super::tokenizer::{TEKKEN, TokenizerFile};
use crate::Error;
use crate::config::json::Json;
use crate::end_tokens::EndTokens;
use crate::input::{self, clean_template};
use crate::source_model::check_text;

pub(super) const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
pub(super) const SPECIAL_TOKENS: &str = "special_tokens_map.json";
pub(super) const GENERATION_CONFIG: &str = "generation_config.json";
pub(super) const TEMPLATE: &str = "chat_template.jinja";
/// Where older multimodal checkpoints keep their template.
pub(super) const PROCESSOR_TEMPLATE: &str = "chat_template.json";
pub(crate) const TEMPLATE_FOLDER: &str = "additional_chat_templates";

const SAMPLING_KEYS: [&str; 5] = [
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
];

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string, or an object with content")]
enum NamedToken {
    Text(String),
    Object { content: String },
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a token id, or a list of them")]
enum Ids {
    One(i64),
    Many(Vec<i64>),
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a template, or a list of named ones")]
enum Templates {
    One(String),
    Many(Vec<NamedTemplate>),
}

#[derive(Deserialize)]
struct NamedTemplate {
    name: String,
    template: String,
}

pub(super) fn read(
    folder: &Path,
    configs: [&Json; 2],
    spec: &ModelSpec,
    warnings: &mut Vec<String>,
) -> Result<TextSpec, Error> {
    let vocab_size = spec.vocab_size;
    let embeds = spec.pooling().is_some();
    let optional = |name| Json::read_optional(&folder.join(name));
    let tokenizer_config = optional(TOKENIZER_CONFIG)?;
    let special_tokens = optional(SPECIAL_TOKENS)?;
    let generation = optional(GENERATION_CONFIG)?;
    // transformers lets the older file win, unless the newer one lists the added tokens.
    let mut naming_files = [&special_tokens, &tokenizer_config];
    if tokenizer_config.fields.contains_key("added_tokens_decoder") {
        naming_files.reverse();
    }
    let bos_names = token_names(naming_files, "bos_token")?;
    let tokenizer = TokenizerFile::read(
        folder,
        &tokenizer_config,
        bos_names.first().map(String::as_str),
    )?;
    check_size(&tokenizer, vocab_size, warnings)?;

    let candidates = |names: &[String], key: &str| -> Result<Vec<u32>, Error> {
        let named = names
            .iter()
            .filter_map(|name| tokenizer.ids.get(name).copied());
        let all = named
            .chain(token_ids(&generation, key)?)
            .chain(token_ids(configs[0], key)?)
            .chain(token_ids(configs[1], key)?);
        Ok(all.filter(|id| (*id as usize) < vocab_size).collect())
    };
    let mut eos_names = token_names(naming_files, "eos_token")?;
    eos_names.extend(tokenizer.usual_eos.map(str::to_owned));
    let mut ends = candidates(&eos_names, "eos_token_id")?;
    ends.extend(candidates(&[], "eos_token_ids")?);
    let leading = &tokenizer.framing.leading;
    let bos = candidates(
        &[if embeds { leading } else { &bos_names }, &leading[..]].concat(),
        "bos_token_id",
    )?
    .first()
    .copied();
    if leading.len() > 1
        || leading
            .first()
            .is_some_and(|name| tokenizer.ids.get(name).copied() != bos)
    {
        return Err(Error::unsupported(
            &tokenizer.path,
            format!("starting prompts with {leading:?} in place of BOS"),
        ));
    }
    let closing = tokenizer
        .framing
        .trailing
        .as_ref()
        .map(|name| tokenizer.ids.get(name).or(ends.first()).copied());
    if closing.is_some() && !embeds {
        warnings
            .push("the tokenizer appends an end token to its input, but prompts get none".into());
    }

    let mut named_templates = templates(folder, &tokenizer_config)?;
    if named_templates.is_empty() && tokenizer.path.ends_with(TEKKEN) {
        warnings.push("it has no chat template, since Mistral keeps that in its own library; to chat, serve it with -chat-template FILE".into());
    }
    let mut end_tokens = end_tokens(&ends, &tokenizer, &named_templates);
    end_tokens.retain(|id| (*id as usize) < vocab_size);
    let setting = |key: &&str| Some((key.to_string(), generation.fields.get(*key)?.as_f64()?));
    let text = TextSpec {
        bos,
        eos: ends.first().copied(),
        end_tokens,
        add_bos: !leading.is_empty() && bos.is_some(),
        template_owns_bos: true,
        closing: closing.flatten().filter(|_| embeds),
        eat_spaces: tokenizer.eat_spaces,
        suppressed_tokens: token_ids(&generation, "suppress_tokens")?,
        chat_template: named_templates.remove("default"),
        named_templates,
        sampling_defaults: SAMPLING_KEYS.iter().filter_map(setting).collect(),
        vocabulary: tokenizer.vocabulary,
    };
    check_text(&tokenizer.path, &text)?;
    Ok(text)
}

/// Adds the tokens with which the templates end a turn. Some checkpoints leave them out, such as
/// gpt-oss's first, which ran on after each call of a tool.
fn end_tokens(
    stated: &[u32],
    tokenizer: &TokenizerFile,
    templates: &BTreeMap<String, String>,
) -> Vec<u32> {
    let known = EndTokens::of(|text| tokenizer.ids.contains_key(text));
    let is_written = |token: &str| templates.values().any(|template| template.contains(token));
    let mut ends = BTreeSet::from_iter(stated.iter().copied());
    for (token, id) in &tokenizer.ids {
        if known.only_ends_message(token) {
            ends.remove(id);
        } else if known.ends_turn(token) && is_written(token) {
            ends.insert(*id);
        }
    }
    ends.into_iter().collect()
}

fn check_size(
    tokenizer: &TokenizerFile,
    vocab_size: usize,
    warnings: &mut Vec<String>,
) -> Result<(), Error> {
    if tokenizer.base_len > vocab_size {
        return Err(Error::damaged(
            &tokenizer.path,
            format!(
                "it has {} tokens but the model embeds only {vocab_size}",
                tokenizer.base_len
            ),
        ));
    }
    // Fine-tunes often add a padding token that the model never sees.
    if let Some((token, _)) = tokenizer
        .ids
        .iter()
        .filter(|(_, id)| **id as usize >= vocab_size)
        .min_by_key(|(_, id)| **id)
    {
        warnings.push(format!(
            "the added tokens from {token:?} on have no embedding, and cannot be used in prompts"
        ));
    }
    Ok(())
}

fn token_names(files: [&Json; 2], key: &str) -> Result<Vec<String>, Error> {
    let tokens = [files[0].get(key)?, files[1].get(key)?]
        .into_iter()
        .flatten();
    Ok(tokens
        .map(|(NamedToken::Text(content) | NamedToken::Object { content })| content)
        .collect())
}

/// Negative ids stand for "none".
fn token_ids(file: &Json, key: &str) -> Result<Vec<u32>, Error> {
    let ids = match file.get(key)? {
        Some(Ids::One(id)) => vec![id],
        Some(Ids::Many(ids)) => ids,
        None => Vec::new(),
    };
    Ok(ids
        .into_iter()
        .filter_map(|id| id.try_into().ok())
        .collect())
}

/// Template files take precedence over tokenizer_config.json.
fn templates(folder: &Path, config: &Json) -> Result<BTreeMap<String, String>, Error> {
    let stated = match config.get("chat_template")? {
        None => Json::read_optional(&folder.join(PROCESSOR_TEMPLATE))?.get("chat_template")?,
        stated => stated,
    };
    let mut templates = match stated {
        Some(Templates::One(template)) => [("default".into(), template)].into(),
        Some(Templates::Many(list)) => list
            .into_iter()
            .map(|named| (named.name, named.template))
            .collect(),
        None => BTreeMap::new(),
    };
    if folder.join(TEMPLATE).exists() {
        templates.insert("default".into(), input::read_text(&folder.join(TEMPLATE))?);
    }
    for entry in folder
        .join(TEMPLATE_FOLDER)
        .read_dir()
        .into_iter()
        .flatten()
        .flatten()
    {
        if let Some(name) = entry
            .file_name()
            .to_str()
            .and_then(|name| name.strip_suffix(".jinja"))
        {
            templates.insert(name.into(), input::read_text(&entry.path())?);
        }
    }
    Ok(templates
        .into_iter()
        .filter(|(_, text)| !text.is_empty())
        .map(|(name, text)| (name, clean_template(&text)))
        .collect())
}
