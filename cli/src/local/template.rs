//! `jitllm template`, which renders a chat template or checks that it keeps the prefix cache.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{anyhow, bail};
use clap::{Args, Subcommand};
use jitllm_container::ModelFile;
use jitllm_text::gate::{self, Difference};
use jitllm_text::{ChatTemplate, TemplateFile, Tokenizer};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::models_folder::ModelsFlag;
use crate::output;

const LOCK_VERSION: u32 = 1;
const LOCKED_TOKENS: usize = 512;

#[derive(Subcommand)]
pub enum Template {
    /// Fail if fixed conversations no longer give the locked tokens, or if they change with the
    /// time of day
    Check {
        #[command(flatten)]
        source: TemplateSource,
        /// The tokens to expect
        #[arg(long, value_name = "FILE")]
        lock: PathBuf,
        /// Write the lock file from this template
        #[arg(long)]
        update: bool,
    },
    /// Print the prompt that a request gives
    Render {
        #[command(flatten)]
        source: TemplateSource,
        /// A body for /v1/chat/completions, /v1/messages or /v1/responses
        #[arg(value_name = "REQUEST.json")]
        request: PathBuf,
    },
}

#[derive(Args)]
pub struct TemplateSource {
    /// A name or a .jlm file
    #[arg(value_name = "MODEL")]
    model: PathBuf,
    #[command(flatten)]
    models: ModelsFlag,
    /// A Jinja template, or a JSON file that holds one, to use in place of the model's own
    #[arg(long, value_name = "FILE")]
    chat_template: Option<PathBuf>,
    #[arg(long)]
    json: bool,
}

#[derive(Serialize, Deserialize)]
struct Lock {
    version: u32,
    /// Null for one that the template refuses.
    conversations: BTreeMap<String, Option<Locked>>,
}

#[derive(Serialize, Deserialize)]
struct Locked {
    count: usize,
    /// For those who read the file's changes. The ids decide.
    text: String,
    ids: String,
}

fn read_text(path: &Path) -> anyhow::Result<String> {
    let text = crate::text_file::read(path).map_err(|why| anyhow!("{}: {why}", path.display()))?;
    Ok(text.trim_start_matches('\u{feff}').into())
}

impl TemplateSource {
    fn open(&self, has_tools: bool) -> anyhow::Result<(ChatTemplate, Tokenizer)> {
        let text = ModelFile::open(&self.models.find(&self.model)?)?.read_text()?;
        let own = text
            .named_templates
            .get("tool_use")
            .filter(|_| has_tools)
            .or(text.chat_template.as_ref());
        let source = match &self.chat_template {
            Some(path) => {
                let file = TemplateFile::parse(&read_text(path)?)
                    .map_err(|why| anyhow!("-chat-template {}: {why}", path.display()))?;
                Some(file.tool_use.filter(|_| has_tools).unwrap_or(file.default))
            }
            None => own.cloned(),
        };
        let source = source.ok_or_else(|| {
            anyhow!(
                "{} has no chat template; give one with -chat-template",
                self.model.display()
            )
        })?;
        let tokenizer = Tokenizer::new(&text)?;
        Ok((ChatTemplate::new(&source, &text, &tokenizer)?, tokenizer))
    }
}

impl Template {
    pub fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Check {
                source,
                lock,
                update,
            } => check(&source, &lock, update),
            Self::Render { source, request } => {
                let body: Value = serde_json::from_str(&read_text(&request)?).map_err(|error| {
                    anyhow!("{}: {error}; give a request's JSON body", request.display())
                })?;
                let (template, tokenizer) = source.open(
                    body["tools"]
                        .as_array()
                        .is_some_and(|tools| !tools.is_empty()),
                )?;
                let rendered = jitllm_gateway::render_prompt(&template, body)?;
                let tokens = tokenizer.encode_chat(&rendered)?.tokens;
                output::report(
                    source.json,
                    &json!({"prompt": rendered.text, "count": tokens.len(), "tokens": tokens}),
                    |_| output::write(&rendered.text),
                )
            }
        }
    }
}

fn read_lock(path: &Path) -> anyhow::Result<Lock> {
    if !path.exists() {
        bail!(
            "there is no lock file {}; write it with -update",
            path.display()
        );
    }
    match serde_json::from_str(&read_text(path)?) {
        Ok(
            lock @ Lock {
                version: ..=LOCK_VERSION,
                ..
            },
        ) => Ok(lock),
        Ok(_) => bail!("a newer jitllm wrote {}; upgrade", path.display()),
        Err(error) => {
            bail!(
                "{} is no lock file ({error}); name another, or remove it and use -update",
                path.display()
            )
        }
    }
}

fn differences(
    locked: &Option<Locked>,
    found: &Result<Vec<u32>, String>,
    tokenizer: &Tokenizer,
) -> Option<String> {
    let (locked, found) = match (locked, found) {
        (None, Err(_)) => return None,
        (None, Ok(_)) => return Some("it renders, and was refused".into()),
        (Some(_), Err(why)) => return Some(format!("it is now refused: {why}")),
        (Some(locked), Ok(found)) => (locked, found),
    };
    let ids: Vec<_> = locked
        .ids
        .split_whitespace()
        .filter_map(|id| id.parse().ok())
        .collect();
    let counts = format!("{} tokens, and {} are locked", found.len(), locked.count);
    match Difference::between(&ids, &found[..found.len().min(LOCKED_TOKENS)], tokenizer) {
        Some(Difference {
            token,
            texts: [old, new],
        }) => Some(format!(
            "{counts}; they differ from token {token}\n    - {old:?}\n    + {new:?}"
        )),
        None => (found.len() != locked.count).then_some(counts),
    }
}

fn check(source: &TemplateSource, path: &Path, update: bool) -> anyhow::Result<()> {
    let (template, tokenizer) = source.open(false)?;
    template.check_renders().map_err(|why| anyhow!(why))?;
    let found = gate::render_all(&template, &tokenizer, Default::default());
    let drift = gate::drift(&template, &tokenizer);
    let (fast, slow): (Vec<_>, Vec<_>) = drift.into_iter().partition(gate::Drift::breaks_the_cache);
    let [mut failures, warnings] =
        [&fast, &slow].map(|drifts| drifts.iter().map(ToString::to_string).collect::<Vec<_>>());
    // A file that is no lock is never overwritten.
    let lock = (!update || path.metadata().is_ok_and(|file| file.len() > 0))
        .then(|| read_lock(path))
        .transpose()?;
    if let Some(lock) = lock.filter(|_| !update) {
        let compare = |(name, tokens): &(&str, _)| {
            let Some(locked) = lock.conversations.get(*name) else {
                return Some(format!("{name}: the lock lacks it"));
            };
            Some(format!(
                "{name}: {}",
                differences(locked, tokens, &tokenizer)?
            ))
        };
        failures.extend(found.iter().filter_map(compare));
    } else if failures.is_empty() {
        let lock = |tokens: &Vec<u32>| {
            let first = &tokens[..tokens.len().min(LOCKED_TOKENS)];
            Locked {
                count: tokens.len(),
                text: tokenizer.detokenize(first, true, |_| {}),
                ids: first
                    .iter()
                    .map(u32::to_string)
                    .collect::<Vec<_>>()
                    .join(" "),
            }
        };
        let conversations = found
            .iter()
            .map(|(name, tokens)| (name.to_string(), tokens.as_ref().ok().map(lock)))
            .collect();
        let text = serde_json::to_string_pretty(&Lock {
            version: LOCK_VERSION,
            conversations,
        })? + "\n";
        std::fs::write(path, text).map_err(|error| {
            anyhow!(
                "cannot write {}: {error}; name a writable -lock",
                path.display()
            )
        })?;
    }
    output::report(
        source.json,
        &json!({"ok": failures.is_empty(), "failures": failures, "warnings": warnings}),
        |_| {
            warnings
                .iter()
                .for_each(|warning| output::line(format_args!("warning: {warning}")));
            failures
                .iter()
                .for_each(|failure| output::line(format_args!("FAIL {failure}")));
            if failures.is_empty() {
                output::line(format_args!(
                    "{} {}",
                    if update {
                        "wrote"
                    } else {
                        "the template matches"
                    },
                    path.display()
                ));
            }
        },
    )?;
    match (fast.is_empty(), failures.is_empty()) {
        (false, _) => bail!(
            "the template would break the prefix cache; take the time out of it, or leave only the date"
        ),
        (_, false) => bail!(
            "the template's prompts have left {}; undo the change, or accept it with -update",
            path.display()
        ),
        _ => Ok(()),
    }
}
