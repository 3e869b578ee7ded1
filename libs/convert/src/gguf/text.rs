//! The vocabulary, special tokens and templates in a GGUF's keys.

use std::collections::{BTreeMap, BTreeSet};

use jitllm_container::{TextSpec, TokenKind, Vocabulary};

use super::{pre_tokenizer, unigram};
use crate::end_tokens::EndTokens;
use crate::gguf_keys::metadata::Metadata;
use crate::input::clean_template;
use crate::{Error, word_piece};

const START_OF_TURN: &[&str] = &["<start_of_turn>", "<|im_start|>"];

/// Gemma 4's and Harmony's. Files give them a type that llama.cpp prints, but any text that spells
/// a token of that type would become it.
const STRUCTURE: &[&str] = &[
    "<|turn>",
    "<|channel>",
    "<channel|>",
    "<|tool_call>",
    "<tool_call|>",
    "<tool_response|>",
    "<|\"|>",
    "<|start|>",
    "<|channel|>",
    "<|constrain|>",
    "<|message|>",
    "<|end|>",
];

/// Each `tokenizer.ggml.NAME_token_id` that names an end token.
const END_KEYS: [&str; 6] = ["eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep"];

/// Pre-tokenizers that start with BOS unless the file says otherwise.
const BOS_BY_DEFAULT: &[&str] = &[
    "llama3",
    "llama-v3",
    "llama-bpe",
    "falcon3",
    "falcon-h1",
    "lfm2",
    "pixtral",
    "tekken",
    "roberta-bpe",
];

/// `general.sampling.*`, and generation_config.json's name for each.
const SAMPLING_KEYS: [(&str, &str); 5] = [
    ("temp", "temperature"),
    ("top_k", "top_k"),
    ("top_p", "top_p"),
    ("min_p", "min_p"),
    ("penalty_repeat", "repetition_penalty"),
];

pub(super) fn token_count(metadata: &Metadata) -> Result<usize, Error> {
    Ok(metadata
        .require::<Vec<&str>>("tokenizer.ggml.tokens")?
        .len())
}

fn tokenizer_model(metadata: &Metadata) -> Result<&str, Error> {
    let has_merges = metadata.values.contains_key("tokenizer.ggml.merges");
    let is_gemma4 = metadata.get("general.architecture")? == Some("gemma4");
    match metadata.require("tokenizer.ggml.model")? {
        // This is how Ollama labels it.
        "llama" if is_gemma4 && has_merges => Ok("gemma4"),
        model @ ("llama" | "gpt2" | "gemma4" | "bert" | "t5") => Ok(model),
        model => Err(Error::unsupported(
            &metadata.path,
            format!("the tokenizer model {model:?}"),
        )),
    }
}

pub(super) fn read(metadata: &Metadata) -> Result<TextSpec, Error> {
    let model = tokenizer_model(metadata)?;
    let tokens: Vec<String> = metadata.require("tokenizer.ggml.tokens")?;
    let count = tokens.len();
    let kinds = per_token(
        metadata,
        "tokenizer.ggml.token_type",
        count,
        TokenKind::Normal.into(),
    )?;
    // Zero is llama.cpp's "undefined", which it never produces.
    let kind = |number: i64| {
        if number == 0 {
            Ok(TokenKind::Unused)
        } else {
            number.try_into()
        }
    };
    let mut kinds: Vec<_> = kinds
        .into_iter()
        .map(kind)
        .collect::<Result<_, _>>()
        .map_err(|why| Error::damaged(&metadata.path, why))?;
    let known_ends = EndTokens::of(|text| tokens.iter().any(|token| token == text));
    // Some published files have markers as plain tokens, which no text would then give.
    let is_control = |token: &str, kind| match (model, kind) {
        ("bert", TokenKind::Normal) => word_piece::MARKERS.contains(&token),
        (_, TokenKind::Normal | TokenKind::UserDefined) => {
            known_ends.ends_turn(token)
                || START_OF_TURN.contains(&token)
                || STRUCTURE.contains(&token)
        }
        _ => false,
    };
    for (token, kind) in tokens.iter().zip(&mut kinds) {
        if is_control(token, *kind) {
            *kind = TokenKind::Control;
        }
    }

    // Old exports write -1 for "none", and llama.cpp ignores any id outside the vocabulary.
    let id = |name: &str, default: Option<i64>| -> Result<Option<u32>, Error> {
        let valid = |id: &i64| (0..count as i64).contains(id);
        let stated = metadata.get(&format!("tokenizer.ggml.{name}_token_id"))?;
        Ok(stated
            .filter(valid)
            .or(default.filter(valid))
            .map(|id| id as u32))
    };
    let is_sentencepiece = model == "llama";
    let is_bert = model == "bert";
    let is_unigram = model == "t5";
    let named = |name: &str| {
        tokens
            .iter()
            .position(|token| token == name)
            .map(|id| id as i64)
    };
    let bos = id(
        "bos",
        if is_bert {
            named("[CLS]")
        } else if is_unigram {
            named("<s>")
        } else {
            is_sentencepiece.then_some(1)
        },
    )?;
    let eos = id("eos", is_sentencepiece.then_some(2))?;
    let mut end_tokens = BTreeSet::from_iter(eos);
    for name in END_KEYS {
        end_tokens.extend(id(name, None)?);
    }
    let listed: Option<Vec<i64>> = metadata.get("tokenizer.ggml.eos_token_ids")?;
    let listed = BTreeSet::from_iter(listed.unwrap_or_default());
    for (id, token) in (0..).zip(&tokens) {
        if known_ends.only_ends_message(token) {
            end_tokens.remove(&id);
        } else if listed.contains(&id.into()) || !is_bert && known_ends.ends_text(token) {
            end_tokens.insert(id);
        }
    }

    let pre = match model {
        "gpt2" => pre_tokenizer::read(metadata, &tokens)?,
        _ => "",
    };
    // SmolLM3 has Llama 3's tokenizer, but not its BOS.
    let is_smollm3 = metadata.get("general.architecture")? == Some("smollm3");
    let stated_bos = metadata.get("tokenizer.ggml.add_bos_token")?;
    let usual_bos =
        is_sentencepiece || is_bert || is_unigram || BOS_BY_DEFAULT.contains(&pre) && !is_smollm3;
    // Early files of Gemma 4 wrongly say that it needs none.
    let add_bos = model == "gemma4" || stated_bos.unwrap_or(usual_bos);
    // The key is misspelt in the format.
    let closing = if is_bert {
        id("seperator", named("[SEP]"))?
    } else if pre == "roberta-bpe" || is_unigram {
        id("seperator", named("</s>"))?
    } else {
        eos.filter(|_| matches!(metadata.get("tokenizer.ggml.add_eos_token"), Ok(Some(true))))
    };
    // Phi-3's tokenizer.json says this of its markers, and its GGUF only by the model's name.
    let name = metadata
        .get::<&str>("general.name")?
        .unwrap_or_default()
        .to_lowercase()
        .replace(['-', ' '], "");
    let is_marker =
        |token: &str| token == "</s>" || token.starts_with("<|") && token != "<|endoftext|>";
    let eaters = (0..)
        .zip(&tokens)
        .filter(|(_, token)| is_sentencepiece && name.contains("phi3") && is_marker(token));
    let eat_spaces = eaters.map(|(id, _)| id).collect();
    let vocabulary = if is_bert {
        let word = |(token, kind): (String, TokenKind)| match (token.strip_prefix('\u{2581}'), kind)
        {
            (_, TokenKind::Control | TokenKind::Unknown) => (token, true),
            (Some(start), _) => (start.to_owned(), false),
            (None, _) => (format!("##{token}"), false),
        };
        let lowercase = metadata
            .get("tokenizer.ggml.normalizer.lowercase")?
            .unwrap_or(true);
        let strip_accents = metadata.get("tokenizer.ggml.normalizer.strip_accents")?;
        Vocabulary::TokenizerJson(word_piece::tokenizer_json(
            tokens.into_iter().zip(kinds).map(word),
            lowercase,
            strip_accents,
        ))
    } else if is_unigram {
        let scores = scores(metadata, count)?;
        Vocabulary::TokenizerJson(unigram::tokenizer_json(metadata, &tokens, &kinds, &scores)?)
    } else if is_sentencepiece {
        let scores = scores(metadata, count)?;
        let add_space_prefix = metadata
            .get("tokenizer.ggml.add_space_prefix")?
            .unwrap_or(true);
        Vocabulary::SentencePiece {
            tokens,
            kinds,
            scores,
            add_space_prefix,
        }
    } else if model == "gemma4" {
        Vocabulary::CharBpe {
            tokens,
            kinds,
            merges: metadata.require("tokenizer.ggml.merges")?,
        }
    } else {
        Vocabulary::ByteBpe {
            tokens,
            kinds,
            merges: metadata.require("tokenizer.ggml.merges")?,
            pre: pre.into(),
            nfc: metadata
                .get("tokenizer.ggml.normalizer.nfc")?
                .unwrap_or(false),
        }
    };
    Ok(TextSpec {
        vocabulary,
        bos,
        eos,
        end_tokens: end_tokens.into_iter().collect(),
        add_bos: add_bos && bos.is_some(),
        template_owns_bos: false,
        closing,
        eat_spaces,
        suppressed_tokens: metadata
            .get("tokenizer.ggml.suppress_tokens")?
            .unwrap_or_default(),
        chat_template: metadata
            .get("tokenizer.chat_template")?
            .filter(|text: &&str| !text.is_empty())
            .map(clean_template),
        named_templates: named_templates(metadata)?,
        sampling_defaults: sampling_defaults(metadata)?,
    })
}

fn scores(metadata: &Metadata, count: usize) -> Result<Vec<f32>, Error> {
    let scores = per_token(metadata, "tokenizer.ggml.scores", count, 0.0f32)?;
    // The container's JSON has no infinities.
    let finite = |score: f32| if score.is_finite() { score } else { f32::MIN };
    Ok(scores.into_iter().map(finite).collect())
}

fn per_token<'a, T>(
    metadata: &'a Metadata,
    key: &str,
    count: usize,
    default: T,
) -> Result<Vec<T>, Error>
where
    T: crate::gguf_keys::metadata::FromValue<'a> + Clone,
{
    let values = metadata.get(key)?.unwrap_or_else(|| vec![default; count]);
    if values.len() != count {
        return Err(Error::damaged(
            &metadata.path,
            format!("{key} has {} entries for {count} tokens", values.len()),
        ));
    }
    Ok(values)
}

fn named_templates(metadata: &Metadata) -> Result<BTreeMap<String, String>, Error> {
    let named = metadata
        .values
        .keys()
        .filter_map(|key| Some((key, key.strip_prefix("tokenizer.chat_template.")?)));
    named
        .map(|(key, name)| Ok((name.to_owned(), clean_template(metadata.require(key)?))))
        .collect()
}

fn sampling_defaults(metadata: &Metadata) -> Result<BTreeMap<String, f64>, Error> {
    let mut defaults = BTreeMap::new();
    for (key, name) in SAMPLING_KEYS {
        let value = metadata
            .get::<f32>(&format!("general.sampling.{key}"))?
            .filter(|value| value.is_finite());
        // Widened through its decimal form, so that 0.6 stays 0.6.
        defaults.extend(
            value
                .and_then(|value| value.to_string().parse().ok())
                .map(|value| (name.to_owned(), value)),
        );
    }
    Ok(defaults)
}
