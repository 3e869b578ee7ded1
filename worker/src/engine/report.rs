//! Tells the gateway what has happened, and where the steps' time went.

use std::time::Duration;

use jitllm_model::SampledToken;
use jitllm_planner::PlacementReport;
use jitllm_proto::worker::{self as proto, Busy, Counters, Ready, Report, event::Kind};
use tokio::sync::mpsc::Sender;
use tonic::Status;

use super::Engine;
use crate::scheduler::{Event, EventKind, Failure, Finish, StepPlan};
use crate::step_cost::StepTime;

pub struct Reporter {
    reports: Sender<Result<Report, Status>>,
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
            reports,
            sent_counters: Counters::default(),
            sent_placement: None,
            times: Counters::default(),
            busy: Vec::new(),
        }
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
        let _ = reporter.reports.blocking_send(Ok(report));
    }

    fn counters(&self) -> Counters {
        let totals = self.scheduler.totals;
        let gpus = self.runner.gpu_counts();
        Counters {
            steps: totals.steps,
            joint_steps: totals.joint_steps,
            tokens_generated: totals.tokens_generated,
            tokens_prefilled: totals.tokens_prefilled,
            tokens_restored: totals.tokens_restored,
            preemptions: totals.preemptions,
            live: self.scheduler.running_count() as u32,
            waiting: self.scheduler.waiting_count() as u32,
            kv_used_bytes: self.scheduler.cache.used_bytes() as u64,
            kv_cached_bytes: self.scheduler.cache.cached_bytes() as u64,
            decode_step_seconds: self.costs.decode_step_seconds(),
            prefill_token_seconds: self.costs.prefill_token_seconds(),
            token_compute_seconds: self.costs.token_compute_seconds(),
            paging_seconds: self.runner.pages().paging_time().as_secs_f64(),
            device_submissions: gpus.submissions,
            device_read_backs: gpus.read_backs,
            device_allocations: gpus.allocations,
            device_fallbacks: self.devices.fallbacks,
            ..self.reporter.times
        }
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
        let on_gpus = &self.runner.gpu_times;
        let on_host = time
            .computing
            .saturating_sub(on_gpus.iter().map(|(_, time)| *time).sum());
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
            self.reporter.busy.push(split(Some(*adapter as u32), *time));
        }
        self.reporter.busy.push(split(None, on_host));
        self.costs.record(plan.decode_work, plan.prefill_work, time);
    }
}

fn encode_event(Event { sequence, kind }: Event) -> proto::Event {
    let kind = match kind {
        EventKind::Started { restored, matched } => Kind::Started(proto::Started {
            restored_tokens: restored as u32,
            matched_tokens: matched as u32,
        }),
        EventKind::Prefilled(tokens) => Kind::Prefilled(tokens as u32),
        EventKind::Scored { position, tokens } => Kind::Scored(proto::Scores {
            position: position as u32,
            tokens: tokens
                .into_iter()
                .map(|token| encode_token(token, None))
                .collect(),
        }),
        EventKind::Token { token, finish } => Kind::Token(encode_token(token, finish)),
        EventKind::Embedding(embedding) => Kind::Token(proto::Token {
            embedding,
            finish: Some(proto::Finish::Length.into()),
            ..proto::Token::default()
        }),
        EventKind::Preempted => Kind::Preempted(proto::Preempted {}),
        EventKind::Failed(Failure::NotFinite) => Kind::Failed(proto::Failure::NotFinite.into()),
        EventKind::Failed(Failure::NoMemory) => Kind::Failed(proto::Failure::NoMemory.into()),
        EventKind::Failed(Failure::NoDevice) => Kind::Failed(proto::Failure::NoDevice.into()),
        EventKind::Failed(Failure::Grammar(why)) => Kind::Refused(why),
        EventKind::Failed(Failure::Unreadable(why)) => Kind::Unreadable(why),
    };
    proto::Event {
        sequence,
        kind: Some(kind),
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
        embedding: Vec::new(),
    }
}
