//! Turns the gateway's messages into the engine's commands, and compiles grammars on the way.

use std::cell::LazyCell;
use std::sync::Arc;

use jitllm_model::{SamplingParams, Tile};
use jitllm_proto::worker::{self as proto, Submit, command::Kind, submit};
use tokio::sync::mpsc;
use tonic::Streaming;

use crate::cache::{Parcel, Piece};
use crate::engine::Command;
use crate::grammar::{Compiler, Grammar};
use crate::logits::{LogitsTracker, Penalties};
use crate::reasoning_budget::{ReasoningBudget, Vocabulary};
use crate::scheduler::{HandOver, PromptTile, Request};
use crate::vision::TileKey;

pub const BACKLOG: usize = 4096;
/// The compiler recurses once for each object of a schema, whose number the gateway bounds.
const COMPILER_STACK_BYTES: usize = 512 << 20;

enum CompilerJob {
    Submit {
        submit: Box<Submit>,
        lark: String,
    },
    /// It is passed on once the submissions before it have been.
    Cancel(u64),
}

/// A submission with a grammar goes by way of another thread, so that neither steps nor other
/// commands wait for the compiler. It returns when the gateway or the engine has gone.
pub async fn forward(
    mut incoming: Streaming<proto::Command>,
    commands: mpsc::Sender<Command>,
    end_tokens: Vec<u32>,
) -> Option<()> {
    let mut compiler = None;
    let mut vocabulary = Vocabulary::default();
    let mut last_compiled = 0;
    loop {
        let command = match incoming.message().await.ok()??.kind? {
            Kind::Vocabulary(given) => {
                vocabulary = given.tokens.into();
                compiler = Some(start_compiler(
                    vocabulary.clone(),
                    end_tokens.clone(),
                    commands.clone(),
                )?);
                continue;
            }
            Kind::Submit(mut submit) => {
                let lark = submit
                    .logits
                    .as_mut()
                    .and_then(|settings| settings.grammar.take());
                if let Some(lark) = lark {
                    last_compiled = last_compiled.max(submit.sequence);
                    compiler
                        .as_ref()?
                        .send(CompilerJob::Submit {
                            submit: Box::new(submit),
                            lark,
                        })
                        .await
                        .ok()?;
                    continue;
                }
                decode_submit(submit, None, &vocabulary)
            }
            Kind::Cancel(id) => {
                // Its submission may still be with the compiler. A second cancel does no harm.
                if id <= last_compiled {
                    compiler
                        .as_ref()?
                        .send(CompilerJob::Cancel(id))
                        .await
                        .ok()?;
                }
                Command::Cancel(id)
            }
            Kind::Parcel(parcel) => decode_parcel(parcel),
            Kind::Pause(id) => Command::Pause(id),
            Kind::Resume(id) => Command::Resume(id),
            Kind::Move(order) => Command::Move {
                settings: order.place?.try_into().ok()?,
                evict_idle: order.evict_idle,
            },
            Kind::Load(_) => continue,
        };
        commands.send(command).await.ok()?;
    }
}

fn start_compiler(
    vocabulary: Vocabulary,
    end_tokens: Vec<u32>,
    commands: mpsc::Sender<Command>,
) -> Option<mpsc::Sender<CompilerJob>> {
    let (sender, mut jobs) = mpsc::channel(BACKLOG);
    let work = move || {
        // A reasoning budget needs only the vocabulary.
        let mut compiler = LazyCell::new(|| Compiler::new(vocabulary.to_vec(), &end_tokens));
        while let Some(job) = jobs.blocking_recv() {
            let command = match job {
                CompilerJob::Cancel(id) => Command::Cancel(id),
                CompilerJob::Submit { submit, lark } => match compiler.compile(&lark) {
                    Ok(grammar) => decode_submit(*submit, Some(grammar), &vocabulary),
                    Err(why) => Command::Refuse(submit.sequence, why),
                },
            };
            if commands.blocking_send(command).is_err() {
                return;
            }
        }
    };
    let thread = std::thread::Builder::new()
        .name("grammar".into())
        .stack_size(COMPILER_STACK_BYTES);
    thread.spawn(work).ok()?;
    Some(sender)
}

pub fn decode_submit(submit: Submit, grammar: Option<Grammar>, vocabulary: &Vocabulary) -> Command {
    let sampling = submit.sampling.unwrap_or_default();
    let settings = submit.logits.unwrap_or_default();
    let penalties = Penalties {
        presence: settings.presence_penalty,
        frequency: settings.frequency_penalty,
        repetition: settings.repetition_penalty.unwrap_or(1.0),
        repetition_window: settings
            .repetition_window
            .map_or(usize::MAX, |len| len as usize),
    };
    let budget = settings.reasoning_budget.map(|budget| ReasoningBudget {
        tokens: budget.tokens as usize,
        openings: budget.openings,
        end_marker: budget.end_marker,
        closing: budget.closing,
        vocabulary: vocabulary.clone(),
    });
    let logits = LogitsTracker::new(&submit.prompt, settings.bias, penalties, grammar, budget);
    Command::Submit(Box::new(Request {
        id: submit.sequence,
        owner: submit.owner,
        weight: submit.weight.unwrap_or(1.0),
        priority: submit.priority,
        logits: logits.map(Box::new),
        prompt_len: submit.prompt.len(),
        fork_points: submit
            .fork_points
            .iter()
            .map(|point| *point as usize)
            .collect(),
        tiles: submit
            .tiles
            .into_iter()
            .map(|tile| decode_tile(tile, submit.owner))
            .collect(),
        second_text: submit.second_text.map(|start| start as usize),
        tokens: [submit.prompt, submit.generated].concat(),
        max_tokens: submit.max_tokens as usize,
        ignore_eos: submit.ignore_eos,
        scores_prompt: submit.score_prompt,
        hand_over: match submit.hand_over {
            None => HandOver::None,
            Some(submit::HandOver::ExportsFrom(position)) => HandOver::Exports {
                sent: position as usize,
            },
            Some(submit::HandOver::Receives(id)) => HandOver::receiving(id),
        },
        params: SamplingParams {
            temperature: sampling.temperature,
            top_k: sampling.top_k,
            top_p: sampling.top_p,
            min_p: sampling.min_p,
            seed: sampling.seed,
            choice: sampling.choice,
            logprobs: sampling.logprobs,
        },
    }))
}

pub fn decode_parcel(parcel: proto::Parcel) -> Command {
    let pieces = parcel.pieces.iter().map(|piece| Piece {
        group: piece.group as usize,
        index: piece.index as usize,
        offset: piece.offset,
        checksum: piece.checksum,
    });
    let decoded = Parcel {
        end: parcel.end as usize,
        pieces: pieces.collect(),
        is_last: parcel.is_last,
    };
    Command::Parcel(parcel.hand_over, decoded)
}

fn decode_tile(tile: proto::Tile, owner: u64) -> PromptTile {
    let digest = tile.digest[..]
        .try_into()
        .expect("the gateway sends a SHA-256");
    PromptTile {
        position: tile.position as usize,
        key: TileKey { owner, digest },
        tile: Arc::new(Tile {
            width: tile.width as usize,
            height: tile.height as usize,
            pixels: tile.pixels.into(),
        }),
        embeddings: None,
    }
}
