//! Where the steps' time went, for the gateway to share out among requests.

use std::time::Duration;

use jitllm_proto::worker::Busy;

use super::Engine;
use crate::pace::StepTime;
use crate::scheduler::Plan;

impl Engine {
    pub(super) fn account(&mut self, plan: &Plan, time: StepTime) {
        let took = time.whole.as_secs_f64();
        let clocks = &mut self.clocks;
        let devices = &self.store.site.busy;
        let on_prompts = match (plan.decode_rows, plan.prefill_work > 0.0) {
            (_, false) => 0.0,
            (0, true) => took,
            _ => (took - self.pace.decode_seconds(plan.decode_work)).max(0.0),
        };
        if plan.decode_rows > 0 {
            clocks.decode_steps = clocks.decode_steps + 1;
            clocks.decode_rows = clocks.decode_rows + plan.decode_rows as u64;
            clocks.interference_seconds += on_prompts;
        }
        let on_host = time
            .computing
            .saturating_sub(devices.iter().map(|(_, time)| *time).sum());
        clocks.turn_seconds += time.turns.as_secs_f64();
        clocks.cpu_wait_seconds += on_host.saturating_sub(time.on_core).as_secs_f64();
        clocks.kv_full_seconds += if plan.is_kv_full { took } else { 0.0 };
        clocks.batch_full_seconds += if plan.is_batch_full { took } else { 0.0 };
        let split = |adapter: Option<usize>, time: Duration| {
            let prefill_seconds = time.as_secs_f64() * on_prompts / took.max(1e-9);
            Busy {
                adapter: adapter.map(|index| index as u32),
                prefill_seconds,
                decode_seconds: time.as_secs_f64() - prefill_seconds,
            }
        };
        self.busy.extend(
            devices
                .iter()
                .map(|(adapter, time)| split(Some(*adapter), *time))
                .chain([split(None, on_host)]),
        );
        self.pace.record(plan.decode_work, plan.prefill_work, time);
    }
}
