//! Finds the model that a name means among a repository's files.

use std::collections::BTreeMap;

use super::name::HubName;
use crate::checkpoint::{INDEX, SINGLE_FILE};
use crate::{Error, Quant, gguf};

/// Where a name has no quant, the first of these that exists. Ollama and llama.cpp also begin with
/// Q4_K_M.
const USUAL_QUANTS: [&str; 12] = [
    "Q4_K_M",
    "Q4_K_XL",
    "Q4_K",
    "Q4_K_S",
    "Q4_0",
    "MXFP4",
    "MXFP4_MOE",
    "Q5_K_M",
    "Q6_K",
    "Q8_0",
    "F16",
    "BF16",
];
const MAX_LISTED_FILES: usize = 30;

/// What the caller asks for beside the name.
#[derive(Clone, Copy)]
pub(crate) struct Wanted {
    pub quant: Option<Quant>,
    /// Whether a name without a quant gets the usual one.
    pub has_default: bool,
}

pub(super) struct Choice {
    /// The file, or the first of a split one. `None` for the checkpoint.
    pub gguf: Option<String>,
    /// The GGUF with that file's vision tower.
    pub projector: Option<String>,
    /// What its floats become.
    pub quant: Option<Quant>,
}

/// A model in one GGUF file or in several.
struct Variant<'a> {
    file: &'a str,
    quant: Option<String>,
}

pub(super) fn choose(name: &HubName, files: &[&str], wanted: Wanted) -> Result<Choice, Error> {
    let has_checkpoint = files.contains(&SINGLE_FILE) || files.contains(&INDEX);
    let variants = variants(files);
    let gguf = |file: &str| Choice {
        gguf: Some(file.into()),
        projector: projector_for(file, files).map(str::to_owned),
        quant: wanted.quant,
    };
    let checkpoint = |quant| Choice {
        gguf: None,
        projector: None,
        quant,
    };
    let refuse = |cause: String, fix: String| Err(Error::hub(&name.repository, cause, fix));

    if let Some(file) = &name.gguf {
        return Ok(gguf(file));
    }
    let found = match &name.quant {
        Some(quant) => with_quant(&variants, quant),
        None if has_checkpoint || variants.is_empty() || !wanted.has_default => {
            let usual = wanted.has_default.then_some(Quant::Q8_0);
            return Ok(checkpoint(wanted.quant.or(usual)));
        }
        None => USUAL_QUANTS
            .iter()
            .map(|quant| with_quant(&variants, quant))
            .find(|found| !found.is_empty())
            .unwrap_or_else(|| variants.iter().collect()),
    };
    match (&found[..], &name.quant) {
        ([variant], _) => Ok(gguf(variant.file)),
        ([], Some(tag)) => match canonical(tag).parse().ok().filter(|_| has_checkpoint) {
            Some(quant) if wanted.quant.is_none_or(|flag| flag == quant) => {
                Ok(checkpoint(Some(quant)))
            }
            Some(_) => refuse(
                format!("-quant differs from :{tag}"),
                "leave one out".into(),
            ),
            None => refuse(
                format!("the repository has no quant {tag}"),
                list_quants(name, &variants, has_checkpoint),
            ),
        },
        _ => refuse(
            "several of its files could be meant".into(),
            list_files(&name.repository, found.iter().map(|variant| variant.file)),
        ),
    }
}

/// The fix for a name that does not lead to one model.
pub(super) fn list_files<'a>(repository: &str, ggufs: impl Iterator<Item = &'a str>) -> String {
    match ggufs.take(MAX_LISTED_FILES).collect::<Vec<_>>().join(", ") {
        ggufs if ggufs.is_empty() => {
            "choose a repository with a safetensors checkpoint or GGUF files".into()
        }
        ggufs => format!("name one of its GGUF files as {repository}/FILE: {ggufs}"),
    }
}

fn list_quants(name: &HubName, variants: &[Variant], has_checkpoint: bool) -> String {
    let mut quants: Vec<_> = variants
        .iter()
        .filter_map(|variant| variant.quant.clone())
        .collect();
    if has_checkpoint {
        quants.extend(Quant::ALL.map(|quant| quant.to_string().to_ascii_uppercase()));
    }
    quants.sort();
    quants.dedup();
    match quants.is_empty() {
        true => list_files(
            &name.repository,
            variants.iter().map(|variant| variant.file),
        ),
        false => format!("choose one of {}", quants.join(", ")),
    }
}

fn variants<'a>(files: &[&'a str]) -> Vec<Variant<'a>> {
    // Some repositories have the same model both whole and split.
    let mut by_stem = BTreeMap::new();
    for file in files.iter().copied().filter(|file| is_model(file)) {
        let first = by_stem.entry(gguf::model_stem(file)).or_insert(file);
        *first = file.min(first);
    }
    let variant = |(stem, file)| Variant {
        file,
        quant: quant_in(stem),
    };
    by_stem.into_iter().map(variant).collect()
}

/// Of a repository's projectors, the one that is named most like the model, and in 16 bits.
fn projector_for<'a>(model: &str, files: &[&'a str]) -> Option<&'a str> {
    let words = |file: &str| -> Vec<String> {
        let words = file.split(['-', '.', '/']).map(str::to_ascii_uppercase);
        words.filter(|word| !begins_like_quant(word)).collect()
    };
    let model = words(model);
    let rank = |file: &&str| {
        let foreign = words(file)
            .iter()
            .filter(|word| !model.contains(word))
            .count();
        let quant = quant_in(file);
        let types = ["F16", "BF16", "F32"];
        let place = types.iter().position(|ty| quant.as_deref() == Some(ty));
        (foreign, place.unwrap_or(types.len()))
    };
    let is_projector =
        |file: &&str| file.ends_with(".gguf") && file.to_ascii_lowercase().contains("mmproj");
    files.iter().copied().filter(is_projector).min_by_key(rank)
}

/// Image projectors, prediction heads and importance matrices are GGUF files too.
fn is_model(file: &str) -> bool {
    let name = file.rsplit('/').next().unwrap_or(file).to_ascii_lowercase();
    let is_imatrix = name.contains("imatrix") && quant_in(&name).is_none();
    let is_companion = name.contains("mmproj") || name.starts_with("mtp-") || is_imatrix;
    file.ends_with(".gguf") && !is_companion
}

/// `Q4_K_XL` also finds Unsloth's `UD-Q4_K_XL`, unless there is a plain one.
fn with_quant<'v, 'a>(variants: &'v [Variant<'a>], quant: &str) -> Vec<&'v Variant<'a>> {
    let named = |quant: String| -> Vec<_> {
        let matches = |variant: &&Variant| variant.quant.as_ref() == Some(&quant);
        variants.iter().filter(matches).collect()
    };
    match named(canonical(quant)) {
        found if found.is_empty() => named(format!("UD-{quant}")),
        found => found,
    }
}

fn canonical(quant: &str) -> String {
    quant.replace("FP16", "F16").replace("FP32", "F32")
}

/// The last word of a path that names a quant, in capitals.
fn quant_in(path: &str) -> Option<String> {
    let path = path.to_ascii_uppercase();
    let words: Vec<_> = path.split(['-', '.', '/']).collect();
    words.iter().enumerate().rev().find_map(|(index, word)| {
        // An underscore may also join the quant to the model's name.
        let starts = word.match_indices('_').map(|(at, _)| at + 1);
        let mut ends = [0].into_iter().chain(starts).map(|at| &word[at..]);
        let quant = canonical(ends.find(|end| begins_like_quant(end))?);
        Some(match words[..index].last() {
            Some(&"UD") => format!("UD-{quant}"),
            _ => quant,
        })
    })
}

fn begins_like_quant(word: &str) -> bool {
    let kind = word.split('_').next().unwrap_or(word);
    ["Q", "IQ", "TQ", "F", "FP", "BF", "MXFP", "NVFP"]
        .iter()
        .filter_map(|start| kind.strip_prefix(start))
        .any(|bits| matches!(bits.parse::<u8>(), Ok(1..=8 | 16 | 32)))
}

#[cfg(test)]
mod tests {
    use super::*;

    const GGUFS: [&str; 13] = [
        "config.json",
        "mmproj-F16.gguf",
        "imatrix_unsloth.gguf",
        "mtp-Qwen3-Q8_0.gguf",
        "Qwen3-Q4_K_M.gguf",
        "Qwen3-Q4_K_S.gguf",
        "Qwen3-UD-Q4_K_XL.gguf",
        "Qwen3-IQ4_XS.gguf",
        "Qwen3.q8_0.gguf",
        "Qwen3.q8_0-00001-of-00001.gguf",
        "qwen3_fp16.gguf",
        "BF16/Qwen3-00002-of-00002.gguf",
        "BF16/Qwen3-00001-of-00002.gguf",
    ];

    /// The file, the type for a checkpoint, or the error.
    fn chosen(tag: &str, files: &[&str]) -> String {
        let name = HubName::parse(&format!("a/b{tag}"), "").unwrap();
        let wanted = Wanted {
            quant: None,
            has_default: true,
        };
        match choose(&name, files, wanted) {
            Ok(choice) => choice
                .gguf
                .unwrap_or_else(|| choice.quant.unwrap().to_string()),
            Err(error) => error.to_string(),
        }
    }

    #[test]
    fn a_quant_finds_its_own_file() {
        for (tag, file) in [
            ("", "Qwen3-Q4_K_M.gguf"),
            (":q4_k_s", "Qwen3-Q4_K_S.gguf"),
            (":ud-q4_k_xl", "Qwen3-UD-Q4_K_XL.gguf"),
            (":Q4_K_XL", "Qwen3-UD-Q4_K_XL.gguf"),
            (":Q8_0", "Qwen3.q8_0-00001-of-00001.gguf"),
            (":F16", "qwen3_fp16.gguf"),
            (":bf16", "BF16/Qwen3-00001-of-00002.gguf"),
        ] {
            assert_eq!(chosen(tag, &GGUFS), file);
        }
        assert_eq!(chosen("", &["x.gguf", "mmproj-Q4_0.gguf"]), "x.gguf");
    }

    #[test]
    fn a_model_gets_its_own_projector_in_16_bits() {
        let files = [
            "mmproj-x-2b-Q8_0.gguf",
            "mmproj-x-2b-f32.gguf",
            "mmproj-x-2b-f16.gguf",
            "mmproj-x-8b-Q8_0.gguf",
        ];
        assert_eq!(projector_for("x-2b-Q8_0.gguf", &files), Some(files[2]));
        assert_eq!(projector_for("x-8b-f16.gguf", &files), Some(files[3]));
        assert_eq!(projector_for("x.gguf", &["x.gguf"]), None);
    }

    #[test]
    fn an_unknown_or_unclear_quant_lists_those_that_exist() {
        for tag in [":Q4_K", ":Q4_XS"] {
            let all = "choose one of BF16, F16, IQ4_XS, Q4_K_M, Q4_K_S, Q8_0, UD-Q4_K_XL";
            assert!(chosen(tag, &GGUFS).ends_with(all), "{tag}");
        }
        assert!(
            chosen(":q4_0", &["1b-q4_0.gguf", "8b-q4_0.gguf", "8b-f16.gguf"])
                .ends_with("a/b/FILE: 1b-q4_0.gguf, 8b-q4_0.gguf")
        );
    }

    #[test]
    fn a_checkpoint_is_quantised_unless_a_gguf_has_the_quant() {
        let files = [INDEX, "x-Q4_0.gguf"];
        assert_eq!(chosen("", &files), "q8_0");
        assert_eq!(chosen(":Q4_K_M", &files), "q4_k");
        assert_eq!(chosen(":Q4_0", &files), "x-Q4_0.gguf");
        assert!(chosen(":Q2_K", &files).ends_with("F16, Q4_0, Q4_K, Q8_0"));
    }
}
