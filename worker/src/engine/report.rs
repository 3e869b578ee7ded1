//! Tells the gateway what has happened, and where the steps' time went.

use std::time::Duration;

use jitllm_model::SampledToken;
use jitllm_planner::PlacementReport;
use jitllm_proto::worker::{self as proto, Busy, Counters, Ready, Report, event::Kind};
use tokio::sync::mpsc::Sender;
use tonic::Status;

use super::Engine;
use crate::cache::Piece;
use crate::scheduler::{Event, EventKind, Failure, Finish, StepPlan};
use crate::step_cost::StepTime;

#[derive(Default)]
pub struct Reporter {
    /// `None` for a draft model, whose events stay with its scheduler.
    reports: Option<Sender<Result<Report, Status>>>,
    /// What the gateway was last told.
    sent_counters: Counters,
    sent_placement: Option<PlacementReport>,
    /// Only the totals of time and of decode steps.
    times: Counters,
    /// Not yet reported.
    busy: Vec<Busy>,
}

impl Reporter {
    pub fn new(reports: Sender<Result<Report, Status>>) -> Self {
        Self {
            reports: Some(reports),
            ..Self::none()
        }
    }

    pub(super) fn none() -> Self {
        Self::default()
    }

    pub(super) fn is_none(&self) -> bool {
        self.reports.is_none()
    }
}

impl Engine {
    pub fn report_ready(&mut self, ready: Ready) {
        self.send(Report {
            ready: Some(ready),
            ..Report::default()
        });
    }

    /// Answers a command to move.
    pub(super) fn report_moved(&mut self) {
        self.send(Report {
            placed: true,
            ..Report::default()
        });
    }

    /// Sends nothing if nothing is new.
    pub(super) fn report(&mut self) {
        self.send(Report::default());
    }

    fn send(&mut self, mut report: Report) {
        let Some(reports) = self.reporter.reports.clone() else {
            return self.reporter.busy.clear();
        };
        let counters = self.counters();
        let reporter = &mut self.reporter;
        report.events = self
            .scheduler
            .take_events()
            .into_iter()
            .map(encode_event)
            .collect();
        if reporter.sent_placement.as_ref() != Some(&self.placement) {
            reporter.sent_placement = Some(self.placement.clone());
            report.placement = Some(self.placement.clone().into());
        }
        if report == Report::default() && counters == reporter.sent_counters {
            return;
        }
        reporter.sent_counters = counters;
        report.counters = Some(counters);
        report.busy = std::mem::take(&mut reporter.busy);
        let _ = reports.blocking_send(Ok(report));
    }

    fn counters(&self) -> Counters {
        let totals = self.scheduler.totals;
        let gpus = self.runner.gpu_counts();
        let draft = self.drafting.model.as_ref().map(|model| &model.engine);
        let paging = [self]
            .into_iter()
            .chain(draft)
            .map(|engine| engine.runner.pages().paging_time());
        Counters {
            steps: totals.steps,
            joint_steps: totals.joint_steps,
            tokens_generated: totals.tokens_generated,
            tokens_prefilled: totals.tokens_prefilled,
            tokens_restored: totals.tokens_restored,
            preemptions: totals.preemptions,
            tokens_drafted: totals.tokens_drafted,
            tokens_accepted: totals.tokens_accepted,
            live: self.scheduler.running_count() as u32,
            waiting: self.scheduler.waiting_count() as u32,
            kv_used_bytes: self.scheduler.cache.used_bytes() as u64,
            kv_cached_bytes: self.scheduler.cache.cached_bytes() as u64,
            decode_step_seconds: self.costs.decode_step_seconds(),
            prefill_token_seconds: self.costs.prefill_token_seconds(),
            token_compute_seconds: self.costs.token_compute_seconds(),
            paging_seconds: paging.sum::<Duration>().as_secs_f64(),
            device_submissions: gpus.submissions,
            device_read_backs: gpus.read_backs,
            device_allocations: gpus.allocations,
            device_fallbacks: self.devices.fallbacks,
            ..self.reporter.times
        }
    }

    /// Encoding counts as work on prompts.
    pub(super) fn record_encoding(
        &mut self,
        time: Duration,
        adapter: Option<usize>,
        holds_up_streams: bool,
    ) {
        let prefill_seconds = time.as_secs_f64();
        if holds_up_streams {
            self.reporter.times.interference_seconds += prefill_seconds;
        }
        self.reporter.busy.push(Busy {
            adapter: adapter.map(|index| index as u32),
            prefill_seconds,
            decode_seconds: 0.0,
        });
    }

    /// Adds a step to the totals of time, which the gateway shares out among requests.
    pub(super) fn record_time(&mut self, plan: &StepPlan, time: StepTime) {
        let took = time.whole.as_secs_f64();
        let on_prompts = if plan.prefill_work == 0.0 {
            0.0
        } else if plan.decode_rows == 0 {
            took
        } else {
            (took - self.costs.decode_seconds(plan.decode_work)).max(0.0)
        };
        let times = &mut self.reporter.times;
        if plan.decode_rows > 0 {
            times.decode_steps += 1;
            times.decode_rows += plan.decode_rows as u64;
            times.interference_seconds += on_prompts;
        }
        let on_gpus = std::mem::take(&mut self.runner.gpu_times);
        let on_host = time.computing.saturating_sub(on_gpus.values().sum());
        times.turn_seconds += time.turns.as_secs_f64();
        times.cpu_wait_seconds += on_host.saturating_sub(time.on_core).as_secs_f64();
        times.kv_full_seconds += if plan.is_kv_full { took } else { 0.0 };
        times.batch_full_seconds += if plan.is_batch_full { took } else { 0.0 };
        let split = |adapter: Option<u32>, time: Duration| {
            let prefill_seconds = time.as_secs_f64() * on_prompts / took.max(1e-9);
            Busy {
                adapter,
                prefill_seconds,
                decode_seconds: time.as_secs_f64() - prefill_seconds,
            }
        };
        for (adapter, time) in on_gpus {
            self.reporter.busy.push(split(Some(adapter as u32), time));
        }
        self.reporter.busy.push(split(None, on_host));
    }
}

pub fn encode_event(Event { sequence, kind }: Event) -> proto::Event {
    let kind = match kind {
        EventKind::Started { restored, matched } => Kind::Started(proto::Started {
            restored_tokens: restored as u32,
            matched_tokens: matched as u32,
        }),
        EventKind::Encoded { seconds } => Kind::Encoded(seconds),
        EventKind::Prefilled(tokens) => Kind::Prefilled(tokens as u32),
        EventKind::Scored { position, tokens } => Kind::Scored(proto::Scores {
            position: position as u32,
            tokens: tokens
                .into_iter()
                .map(|token| encode_token(token, None))
                .collect(),
        }),
        EventKind::Token {
            token,
            finish,
            drafted,
            was_drafted,
        } => Kind::Token(proto::Token {
            drafted: drafted as u32,
            was_drafted,
            ..encode_token(token, finish)
        }),
        EventKind::Embedding(embedding) => Kind::Token(proto::Token {
            embedding,
            finish: Some(proto::Finish::Length.into()),
            ..proto::Token::default()
        }),
        EventKind::Exported { parcel, seconds } => Kind::Exported(proto::Parcel {
            hand_over: sequence,
            end: parcel.end as u32,
            pieces: parcel.pieces.into_iter().map(encode_piece).collect(),
            is_last: parcel.is_last,
            seconds,
        }),
        EventKind::Received(tokens) => Kind::Received(tokens as u32),
        EventKind::Preempted => Kind::Preempted(proto::Preempted {}),
        EventKind::Failed(Failure::NotFinite) => Kind::Failed(proto::Failure::NotFinite.into()),
        EventKind::Failed(Failure::NoMemory) => Kind::Failed(proto::Failure::NoMemory.into()),
        EventKind::Failed(Failure::NoImageMemory) => {
            Kind::Failed(proto::Failure::NoImageMemory.into())
        }
        EventKind::Failed(Failure::NoDevice) => Kind::Failed(proto::Failure::NoDevice.into()),
        EventKind::Failed(Failure::Grammar(why)) => Kind::Refused(why),
        EventKind::Failed(Failure::Unreadable(why)) => Kind::Unreadable(why),
    };
    proto::Event {
        sequence,
        kind: Some(kind),
    }
}

fn encode_piece(piece: Piece) -> proto::Piece {
    proto::Piece {
        group: piece.group as u32,
        index: piece.index as u32,
        offset: piece.offset,
        checksum: piece.checksum,
    }
}

fn encode_token(token: SampledToken, finish: Option<Finish>) -> proto::Token {
    let alternatives = token.alternatives.iter().map(|each| proto::Alternative {
        id: each.id,
        logprob: each.logprob,
    });
    let finish = finish.map(|finish| match finish {
        Finish::EndToken => proto::Finish::EndToken,
        Finish::Length => proto::Finish::Length,
    });
    proto::Token {
        id: token.id,
        logprob: token.logprob,
        alternatives: alternatives.collect(),
        finish: finish.map(Into::into),
        ..proto::Token::default()
    }
}
