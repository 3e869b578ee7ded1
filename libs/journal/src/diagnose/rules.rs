//! Finds the cause of a clear slowdown that no indicator accounts for: with few requests, with new
//! clients, or under more load.
//!
//! One cause usually makes several signals worse. Longer prompts also fill the KV cache and the
//! queue, for example. So the causes are tried in a fixed order, each before those that it can
//! bring about, and the first that fits is the answer.

use super::causes::{Cause, commonest_code};
use super::signals::Signal::{self, *};
use super::signals::{Window, is_invalid, waited_ms, work_ms};
use crate::code::CONTEXT_LENGTH_EXCEEDED;
use crate::record::Record;

pub struct Rules<'a> {
    pub before: Window<'a>,
    pub after: Window<'a>,
}

impl Rules<'_> {
    pub fn slowdown(&self, itl_rose: bool) -> Cause {
        self.waits()
            .or_else(|| self.more_work(itl_rose))
            .or_else(|| self.fewer_drafts(itl_rose))
            .or_else(|| self.overload(itl_rose))
            .unwrap_or(Cause::Unknown)
    }

    /// Requests fail, or are refused as invalid.
    pub fn errors(&self) -> Option<Cause> {
        if self.worse(Failures) || self.worse(Restarts) {
            return Some(Cause::EngineFailures);
        }
        let are_too_long = commonest_code(self.after, is_invalid) == Some(CONTEXT_LENGTH_EXCEEDED);
        self.worse(RefusedAsInvalid).then_some(match are_too_long {
            true => Cause::LongerPrompts,
            false => Cause::Unknown,
        })
    }

    /// The same work takes longer, because it waits for something or runs somewhere slower.
    fn waits(&self) -> Option<Cause> {
        let is_much_of = |signal, share: f64, whole| {
            self.worse(signal) && self.rise(signal) > share * self.mean_rise(whole)
        };
        let rules = [
            (Cause::ColdLoad, is_much_of(Load, 0.3, waited_ms)),
            (Cause::SlowUpload, is_much_of(Upload, 0.3, waited_ms)),
            (
                Cause::SlowClient,
                is_much_of(SlowClient, 0.4, Record::end_ms),
            ),
            (Cause::HostPlacement, self.worse(HostLayers)),
            (Cause::Paging, self.wait_is_the_cause(Paging)),
            (Cause::OtherModel, self.wait_is_the_cause(OtherModel)),
            (Cause::CpuStarved, self.wait_is_the_cause(CpuWait)),
        ];
        rules.into_iter().find(|rule| rule.1).map(|rule| rule.0)
    }

    /// Each request needs more computing than before.
    fn more_work(&self, itl_rose: bool) -> Option<Cause> {
        if self.worse(HitRate) && self.worse(Recomputed) {
            return Some(Cause::PrefixCacheBroken);
        }
        if self.worse(PromptTokens) && self.worse(Prefill) {
            return Some(Cause::LongerPrompts);
        }
        // The median prompt does not explain it, so a few long ones may be slowing down the rest.
        if self.mean_prompt_grew() && self.worse(Interference) && itl_rose {
            return Some(Cause::PrefillInterference);
        }
        self.worse(OutputTokens).then_some(Cause::LongerOutputs)
    }

    /// Drafts also fade in a fuller batch, and stop beside prompts, and then that is the cause.
    pub fn crowds_out_drafts(&self) -> bool {
        self.worse(BatchSize) || self.worse(Interference)
    }

    fn fewer_drafts(&self, itl_rose: bool) -> Option<Cause> {
        (itl_rose && self.worse(FromDrafts) && !self.crowds_out_drafts())
            .then_some(Cause::DraftsRejected)
    }

    /// There is more traffic than the KV cache, the queue or the batch has room for.
    fn overload(&self, itl_rose: bool) -> Option<Cause> {
        let bottleneck = self.bottleneck();
        let is_clear = match bottleneck {
            Cause::KvPressure => true,
            Cause::Queueing => self.worse(RefusedAsBusy) || self.worse(Queued),
            _ => false,
        };
        if is_clear {
            return Some(bottleneck);
        }
        if self.worse(BatchSize) && itl_rose {
            return Some(Cause::DecodeContention);
        }
        (self.mean_prompt_grew() && self.worse(Prefill)).then_some(Cause::LongerPrompts)
    }

    /// What gives out, if there is more traffic.
    pub fn bottleneck(&self) -> Cause {
        if self.worse(KvWait) || self.worse(Preemptions) || self.worse(Evicted) {
            return Cause::KvPressure;
        }
        let decode_rise = self.mean_rise(|record| record.timings.decode_ms);
        match self.worse(RefusedAsBusy) || self.rise(Queued) > decode_rise {
            true => Cause::Queueing,
            false => Cause::DecodeContention,
        }
    }

    fn worse(&self, signal: Signal) -> bool {
        self.after.is_worse_than(self.before, signal)
    }

    fn rise(&self, signal: Signal) -> f64 {
        self.after.measure(signal) - self.before.measure(signal)
    }

    pub fn mean_rise(&self, value: fn(&Record) -> f64) -> f64 {
        self.after.mean(value) - self.before.mean(value)
    }

    fn mean_prompt_grew(&self) -> bool {
        let tokens = |record: &Record| record.prompt_tokens as f64;
        self.mean_rise(tokens) > 0.4 * self.before.mean(tokens)
    }

    /// Larger requests also wait longer for the disk or the cores. So if requests have grown, a
    /// wait is the cause only if it explains at least as much of the slowdown as their growth does.
    fn wait_is_the_cause(&self, wait: Signal) -> bool {
        let requests_grew = self.worse(PromptTokens)
            || self.worse(OutputTokens)
            || self.worse(Recomputed)
            || self.mean_prompt_grew();
        let slowdown = self.after.mean(work_ms) / self.before.mean(work_ms);
        let from_wait =
            (1.0 - self.before.measure(wait)) / (1.0 - self.after.measure(wait)).max(1e-3);
        // The two factors multiply, so the wait is the larger one if its square reaches the whole.
        self.worse(wait) && (!requests_grew || from_wait.powi(2) >= slowdown)
    }
}
