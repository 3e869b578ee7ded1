//! Measured step costs, and how much prompt work they allow beside running streams.

use std::time::Duration;

use jitllm_model::{Group, Program, TensorShape};

use crate::step_curve::StepCurve;

/// Without `-itl-target`, a step with prompt work may take this many plain decode steps.
const DEFAULT_STRETCH: f64 = 3.0;
/// Steps vary, so aim below the target.
const MARGIN: f64 = 0.9;
/// The first measurement of a row's cost includes page faults, and so comes out too high.
const LEAST_EFFICIENT_ROWS: usize = 8;
/// How many int8 multiply-adds take the time of one in attention, which is in f32.
const ATTENTION_COST: f64 = 3.0;

/// The work of attending to one earlier position, where a token's pass through the weights is 1.
pub fn position_work(program: &Program) -> f64 {
    let for_position: usize = program
        .attentions()
        .map(|attention| attention.query_width() + attention.result_width())
        .sum();
    let experts_used = program.buffer_widths().routed_rows(1);
    let mut for_weights = 0;
    for tensor in &program.tensors {
        let is_met = match tensor.group {
            Group::Layer(_) => true,
            Group::Expert { expert, .. } => (expert as usize) < experts_used,
            Group::Embedding | Group::LayerInputs | Group::Head | Group::Vision => false,
        };
        if let TensorShape::Matrix { rows, cols } = tensor.shape
            && is_met
        {
            for_weights += rows * cols;
        }
    }
    ATTENTION_COST * for_position as f64 / for_weights as f64
}

#[derive(Clone, Copy)]
pub struct StepTime {
    pub whole: Duration,
    /// Without waits for the disk and for other workers.
    pub computing: Duration,
    pub turns: Duration,
    /// The part of `computing` in which the engine's thread was on a core.
    pub on_core: Duration,
}

impl StepTime {
    fn waiting(&self) -> Duration {
        self.whole.saturating_sub(self.computing)
    }
}

#[derive(Default)]
pub struct StepCosts {
    target: Option<f64>,
    /// The work and the seconds of recent steps that only decoded.
    decode_work: f64,
    decode_seconds: f64,
    /// Seconds that a unit of prompt work adds to a step.
    marginal: f64,
    /// Seconds of computing in a step of one token.
    token_compute: f64,
    /// Seconds that a step of any size waits, for the disk or for other workers.
    waiting: f64,
    /// The least seconds that a unit of work has taken in any step. `marginal` swings too much
    /// when steps change size.
    row_compute: f64,
}

impl StepCosts {
    /// Starts from the time of a step of one token, and of one of `tokens`.
    pub fn new(target: Option<f64>, one: StepTime, tokens: usize, many: StepTime) -> Self {
        let row_compute = many.computing.as_secs_f64().max(1e-9) / tokens as f64;
        Self {
            target,
            decode_work: 1.0,
            decode_seconds: one.whole.as_secs_f64(),
            marginal: row_compute,
            token_compute: one.computing.as_secs_f64(),
            waiting: one.waiting().as_secs_f64(),
            row_compute,
        }
    }

    pub fn token_compute_seconds(&self) -> f64 {
        self.token_compute
    }

    pub fn decode_step_seconds(&self) -> f64 {
        self.decode_seconds
    }

    pub fn prefill_token_seconds(&self) -> f64 {
        self.marginal
    }

    pub fn decode_seconds(&self, work: f64) -> f64 {
        let known = self.decode_work;
        let seconds = self.decode_seconds;
        (seconds + (work - known) * self.marginal).max(seconds * (work / known).min(1.0))
    }

    /// The prompt work that may run beside this much decoding.
    pub fn allowance(&self, decode_work: f64) -> f64 {
        let alone = self.decode_seconds(decode_work);
        (self.longest_step(alone) - alone) / self.marginal
    }

    /// How long prompts or drafts may make a step that would take `alone` seconds without them.
    pub fn longest_step(&self, alone: f64) -> f64 {
        MARGIN * self.target.unwrap_or(DEFAULT_STRETCH * alone)
    }

    /// The rows whose arithmetic takes as long as a step of one row, which only reads the weights.
    pub fn efficient_rows(&self) -> usize {
        let one_row = self.token_compute + self.waiting;
        ((one_row / self.row_compute) as usize).max(LEAST_EFFICIENT_ROWS)
    }

    pub fn first_curve(&self) -> StepCurve {
        StepCurve::new(self.decode_seconds(1.0), self.marginal)
    }

    pub fn record(&mut self, decode_work: f64, prefill_work: f64, time: StepTime) {
        let took = time.whole.as_secs_f64();
        // One step that the system interrupted must not move an estimate far.
        let blend = |old: f64, new: f64| old + 0.25 * (new.clamp(old / 2.0, old * 2.0) - old);
        self.waiting += 0.25 * (time.waiting().as_secs_f64() - self.waiting);
        let for_row = time.computing.as_secs_f64() / (decode_work + prefill_work);
        if for_row < self.row_compute {
            self.row_compute = blend(self.row_compute, for_row);
        }
        if prefill_work == 0.0 {
            self.decode_seconds = blend(self.decode_seconds(decode_work), took);
            self.decode_work = decode_work;
            if decode_work < 2.0 {
                self.token_compute = blend(self.token_compute, time.computing.as_secs_f64());
            }
        } else if decode_work > 0.0 {
            // A step that the prompts did not fill says little about what a full one costs.
            if prefill_work >= self.allowance(decode_work).min(32.0) / 2.0 {
                self.marginal = blend(
                    self.marginal,
                    (took - self.decode_seconds(decode_work)) / prefill_work,
                );
            }
        } else if prefill_work >= 64.0 {
            self.marginal = blend(self.marginal, took / prefill_work);
        }
        self.marginal = self.marginal.max(1e-9);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A machine whose steps are bound by memory at first, and by arithmetic from 20 tokens on.
    fn step(work: f64) -> StepTime {
        let whole = Duration::from_secs_f64(0.020f64.max(work * 0.001));
        StepTime {
            whole,
            computing: whole,
            turns: Duration::ZERO,
            on_core: whole,
        }
    }

    #[test]
    fn steps_settle_just_under_the_target_from_a_poor_first_guess() {
        for (target, seconds) in [(None, 0.060), (Some(0.2), 0.2)] {
            let mut costs = StepCosts::new(target, step(60.0), 1, step(1.0));
            for _ in 0..30 {
                costs.record(2.0, 0.0, step(2.0));
            }
            for _ in 0..60 {
                let work = costs.allowance(2.0);
                costs.record(2.0, work, step(2.0 + work));
            }
            let share = step(2.0 + costs.allowance(2.0)).whole.as_secs_f64() / seconds;
            assert!((0.8..1.0).contains(&share), "{share} of the target");
        }
    }

    #[test]
    fn the_least_useful_step_follows_the_machine_and_the_disk() {
        let mut costs = StepCosts::new(None, step(1.0), 4, step(4.0));
        assert_eq!(costs.efficient_rows(), LEAST_EFFICIENT_ROWS);
        for _ in 0..40 {
            costs.record(0.0, 256.0, step(256.0));
        }
        assert!((19..=20).contains(&costs.efficient_rows()));

        let mut paging = step(8.0);
        paging.whole += Duration::from_millis(200);
        for _ in 0..40 {
            costs.record(8.0, 0.0, paging);
        }
        assert!((219..=220).contains(&costs.efficient_rows()));
    }
}
