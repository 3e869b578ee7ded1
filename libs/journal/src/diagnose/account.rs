//! Accounts for a rise: finds its causes, the traffic in which each lies, and each one's share.

use super::causes::Cause;
use super::indicator::{INDICATORS, Indicator, unqueued_ttft_ms};
use super::load;
use super::rules::Rules;
use super::scope::Scope;
use super::series::LEAST_VALUES;
use super::signals::{Signal, Window, is_error, waited_ms, work_ms};
use super::symptom::{ERRORS, Latency, Symptom, Timing, symptoms};
use crate::record::Record;

/// A cause must have added this share to the time of the requests in which it lies: to their first
/// token if it delays that, and otherwise to their end.
const LEAST_COST: f64 = 0.05;

pub struct Finding {
    pub cause: Cause,
    pub scope: Scope,
    /// The milliseconds that it adds to the average request, and in the end its share of the rise.
    pub weight: f64,
    latency: Latency,
}

/// Either both are empty or neither is. The worst comes first in each.
#[derive(Default)]
pub struct Account {
    pub symptoms: Vec<Symptom>,
    pub findings: Vec<Finding>,
    /// The traffic in which the symptoms were seen.
    pub seen_in: Scope,
    /// Whether latency has risen, but only with the traffic's usual bursts or its daily swell.
    pub is_busy: bool,
}

impl Account {
    pub fn of(before: Window, after: Window, timing: Timing) -> Self {
        let symptoms = symptoms(before, after, timing);
        let rules = Rules { before, after };
        let found = |indicator| indicated(indicator, &rules);
        let mut findings: Vec<_> = INDICATORS.iter().filter_map(found).collect();
        drop_side_effects(&mut findings);
        if timing == Timing::InTurn && findings.is_empty() {
            findings.extend(costly_newcomer(&rules, !symptoms.is_empty()));
        }
        if timing == Timing::InTurn {
            add_load(&mut findings, &rules, !symptoms.is_empty());
        }
        let has = |name| symptoms.iter().any(|symptom| symptom.name == name);
        if let Some(cause) = rules.errors().filter(|_| has(ERRORS)) {
            findings.retain(|finding| finding.cause != cause);
            // A request that fails has lost more than any that is slow.
            let others: f64 = findings.iter().map(|finding| finding.weight).sum();
            findings.push(Finding {
                cause,
                scope: Scope::of_excess(before, after, |record| f64::from(is_error(record))),
                weight: 2.0 * others + 1.0,
                latency: Latency::E2e,
            });
        }
        if findings.is_empty() && !symptoms.is_empty() {
            let cause = rules.slowdown(has(Latency::Itl.name()));
            let is_burst = cause.comes_with_load() && load::is_only_bursts(before, after);
            // A real surge fills the queue or the batch, and then has that for its cause.
            let may_be_sudden = timing == Timing::FarApart || cause == Cause::Unknown;
            let is_swell = !has(ERRORS) && load::is_daily_swell(before, after, may_be_sudden);
            if timing != Timing::SideBySide && (is_burst || is_swell) {
                return Self {
                    is_busy: true,
                    ..Self::default()
                };
            }
            findings.push(by_rule(cause, &rules));
        }
        findings.sort_by(|a, b| b.weight.total_cmp(&a.weight));
        let total: f64 = findings.iter().map(|finding| finding.weight).sum();
        for finding in &mut findings {
            finding.weight /= total;
        }
        let mut account = Self {
            symptoms,
            findings,
            ..Self::default()
        };
        account.look_closer(&rules, timing);
        account
    }

    /// A cause may be too small or too confined to stand out in all latencies together.
    fn look_closer(&mut self, rules: &Rules, timing: Timing) {
        let Some(first) = self.findings.first().filter(|_| self.symptoms.is_empty()) else {
            return;
        };
        if !first.cause.comes_with_load() {
            self.seen_in = first.scope.clone();
        }
        let [before, after] = self.seen_in.sides(rules.before, rules.after);
        let [before, after] = [Window(&before), Window(&after)];
        self.symptoms = symptoms(before, after, timing);
        for finding in &self.findings {
            let symptom = finding.latency.symptom(before, after);
            if self.symptoms.iter().all(|one| one.name != symptom.name) {
                self.symptoms.push(symptom);
            }
        }
    }
}

fn indicated(indicator: &Indicator, rules: &Rules) -> Option<Finding> {
    let shift = |before: Window, after: Window| indicator.shift(before, after);
    let scope = Scope::of_rise(rules.before, rules.after, indicator.least, shift)?;
    let [before, after] = scope.sides(rules.before, rules.after);
    let [before, after] = [Window(&before), Window(&after)];
    let is_something_else = match indicator.cause {
        // A few long prompts among the usual ones are `prefill_interference`.
        Cause::LongerPrompts => {
            after.measure(Signal::PromptTokens) < 1.05 * before.measure(Signal::PromptTokens)
                && after.is_worse_than(before, Signal::Interference)
        }
        Cause::DraftsRejected => rules.crowds_out_drafts(),
        _ => false,
    };
    let cost = (indicator.cost)(before, after);
    let usual_ms = before.mean(|record| match indicator.latency {
        Latency::Ttft => unqueued_ttft_ms(record),
        _ => record.end_ms() - record.timings.queued_ms,
    });
    let is_felt = cost >= LEAST_COST * usual_ms && indicator.latency.has_moved(before, after);
    (is_felt && !is_something_else).then(|| Finding {
        cause: indicator.cause,
        weight: cost.max(1e-9) * after.0.len() as f64 / rules.after.0.len() as f64,
        latency: indicator.latency,
        scope,
    })
}

/// A new key has no past to differ from. It is a cause if its requests cost far more than the
/// others', and latency has risen since it came.
fn costly_newcomer(rules: &Rules, is_slower: bool) -> Option<Finding> {
    let Rules { before, after } = *rules;
    let is_new = |part: &Scope| {
        let count = |side: Window| side.count(|record| part.contains(record));
        part.key.is_some() && count(before) < LEAST_VALUES && count(after) >= 2 * LEAST_VALUES
    };
    let mut newcomers = Scope::default().parts(after.0).into_iter().filter(is_new);
    newcomers.find_map(|scope| {
        let own = after.select(|record| scope.contains(record));
        let others = after.select(|record| !scope.contains(record));
        let [own, others] = [Window(&own), Window(&others)];
        let extra = |signal| own.measure(signal) - others.measure(signal);
        let cause = if extra(Signal::Recomputed) >= 0.3 {
            Cause::PrefixCacheBroken
        } else if extra(Signal::PromptTokens) >= 2.0 * others.measure(Signal::PromptTokens) {
            Cause::LongerPrompts
        } else {
            return None;
        };
        let hurts = |latency: Latency| latency.has_grown(before, others, 3.0);
        let prefill_ms = |side: Window| side.mean(|record| record.timings.prompt_ms());
        let added_ms = prefill_ms(own) - prefill_ms(before);
        (added_ms > 0.0 && (is_slower || Latency::ALL.into_iter().any(hurts))).then(|| Finding {
            cause,
            scope,
            weight: added_ms * own.0.len() as f64 / after.0.len() as f64,
            latency: Latency::Ttft,
        })
    })
}

/// A small finding beside a large one, in the same requests and the same latency, is part of it.
fn drop_side_effects(findings: &mut Vec<Finding>) {
    let all: Vec<_> = findings
        .iter()
        .map(|one| (one.scope.clone(), one.latency, one.weight))
        .collect();
    findings.retain(|own| {
        !all.iter().any(|(scope, latency, weight)| {
            (scope, latency) == (&own.scope, &own.latency) && own.weight < 0.15 * weight
        })
    });
}

/// More work makes everyone wait. More requests and costlier ones share that wait, by how much
/// each has added to the work.
fn add_load(findings: &mut Vec<Finding>, rules: &Rules, is_slower: bool) {
    let Rules { before, after } = *rules;
    // By itself, a surge of all traffic is left to the rules.
    let is_second_cause = is_slower && !findings.is_empty() && load::has_surged(before, after);
    // A client that is a cause already is a flood too only if it brings most of the requests.
    let is_named = |scope: &Scope| findings.iter().any(|finding| finding.scope == *scope);
    let flood = load::flood(before, after, is_slower)
        .filter(|scope| !is_named(scope) || load::rate_ratio(before, after) >= 2.0);
    let Some(scope) = flood.or(is_second_cause.then(Scope::default)) else {
        return;
    };
    let direct: f64 = findings.iter().map(|finding| finding.weight).sum();
    let from_requests = load::rate_ratio(before, after).ln();
    let from_costs = (direct / before.mean(work_ms).max(1e-9)).ln_1p();
    let itl_ratio = after.itl().ratio_to(&before.itl(), 50);
    // A flood of short requests lowers the mean time, though each takes longer than it would have.
    let slowed = rules.mean_rise(waited_ms) + before.mean(work_ms) * (itl_ratio - 1.0);
    let waiting = (rules.mean_rise(Record::end_ms).max(slowed) - direct).max(0.1 * direct + 1e-9);
    let own = waiting * from_requests / (from_requests + from_costs);
    for finding in findings.iter_mut() {
        finding.weight *= 1.0 + (waiting - own) / direct;
    }
    let cause = rules.bottleneck();
    findings.push(Finding {
        cause,
        scope,
        weight: own,
        latency: match cause {
            Cause::DecodeContention => Latency::Itl,
            _ => Latency::Ttft,
        },
    });
}

fn by_rule(cause: Cause, rules: &Rules) -> Finding {
    let amount: Option<fn(&Record) -> f64> = match cause {
        Cause::SlowUpload => Some(|record| record.timings.upload_ms),
        Cause::SlowClient => Some(Record::client_ms),
        Cause::LongerOutputs => Some(|record| record.generated_tokens as f64),
        Cause::PrefixCacheBroken | Cause::LongerPrompts | Cause::PrefillInterference => {
            Some(|record| record.computed_tokens() as f64)
        }
        Cause::KvPressure | Cause::Queueing | Cause::DecodeContention => Some(|_| 1.0),
        _ => None,
    };
    let scope = amount.map(|amount| Scope::of_excess(rules.before, rules.after, amount));
    Finding {
        cause,
        scope: scope.unwrap_or_default(),
        weight: 1.0,
        latency: Latency::E2e,
    }
}
