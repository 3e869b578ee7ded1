//! How a worker sizes its steps and its KV pool within the host's budget.

use std::sync::Arc;

use jitllm_container::ModelFile;
use jitllm_model::{BLOCK_TOKENS, BatchLimits, KvLayout, KvType, ModelSpec, Program};
use jitllm_paging::{Claim, HEADROOM_DIVISOR, WeightLayout, claimed_bytes};
use jitllm_sys::units::size;

use crate::cpu::cpu_scratch_bytes;
use crate::gpu::GpuFootprint;
use crate::placer::{DeviceMemory, Placer, RESERVED_KV_TOKENS};
use crate::report::PlacementReport;
use crate::selection::DeviceSelection;

/// Steps are made smaller until their buffers take at most one part in this many of the budget.
pub(crate) const SCRATCH_SHARE: u64 = 8;
/// KV that may wait to be written to `-kv-cache`.
const DISK_BACKLOG_BYTES: usize = 64 << 20;

/// The settings that decide how much memory a worker takes.
#[derive(Clone, Copy)]
pub struct WorkerLimits {
    pub threads: usize,
    pub context: usize,
    pub max_batch: usize,
    pub max_batch_tokens: Option<usize>,
    /// `-kv-mem`.
    pub kv_bytes: Option<u64>,
    pub kv_type: KvType,
    pub has_disk_cache: bool,
    pub maxmem_bytes: Option<u64>,
    pub pin: bool,
    /// Whether it drafts with the model's prediction head, if that has one.
    pub uses_prediction_head: bool,
}

impl WorkerLimits {
    fn part_in_use(&self, spec: &ModelSpec) -> ModelSpec {
        let mut spec = spec.with_kv_type(self.kv_type);
        spec.prediction_layer
            .take_if(|_| !self.uses_prediction_head);
        spec
    }

    /// Refuses a KV pool in which not even one token would fit.
    pub fn check(&self, spec: &ModelSpec) -> Result<(), String> {
        let layout = KvLayout::new(&self.part_in_use(spec), self.context);
        let least = (layout.least_blocks() * layout.whole_block().block_bytes()) as u64;
        if self.kv_bytes.is_some_and(|bytes| bytes < least) {
            let least = size(least.next_multiple_of(1 << 10));
            return Err(format!(
                "-kv-mem is less than this model's KV page of {least}; raise it"
            ));
        }
        Ok(())
    }
}

/// What a worker takes beside its weights.
pub struct HostPlan {
    pub program: Arc<Program>,
    pub batch: BatchLimits,
    /// The tokens that a step would have, if the budget had room for their buffers.
    pub wanted_tokens: usize,
    /// Reserved at load: the buffers, the vectors that the CPU copies, and the KV blocks for one token.
    pub fixed_bytes: u64,
    limits: WorkerLimits,
    budget: u64,
}

/// Prompt tokens in a step: enough to outweigh reading the weights. An expert sees only a share.
pub fn chunk_tokens(spec: &ModelSpec) -> usize {
    let usual = if spec.experts().is_some() { 512 } else { 256 };
    usual.max(spec.whole_tile_tokens())
}

/// What one position takes in the KV cache, until a sliding window leaves it behind.
pub fn kv_bytes_per_token(spec: &ModelSpec, kv_type: KvType) -> u64 {
    KvLayout::new(&spec.with_kv_type(kv_type), spec.context).bytes_per_token() as u64
}

/// How many entries of this size may wait for the disk. More are dropped, so no stream waits.
pub fn disk_cache_backlog(entry_bytes: usize) -> usize {
    (DISK_BACKLOG_BYTES / entry_bytes.max(1)).clamp(16, 1024)
}

/// The same for checkpoints, of which a prompt may leave two in quick succession.
pub fn checkpoint_backlog(checkpoint_bytes: usize) -> usize {
    (DISK_BACKLOG_BYTES / checkpoint_bytes).clamp(2, 64)
}

/// Where a worker would put the layers. `memory` is what each of the selection's devices has.
pub fn predict_placement(
    file: &ModelFile,
    limits: WorkerLimits,
    budget: u64,
    selection: DeviceSelection,
    memory: &[DeviceMemory],
) -> PlacementReport {
    let plan = HostPlan::new(file.spec(), limits, budget);
    let for_weights = budget.saturating_sub(plan.fixed_bytes);
    let floor_bytes = WeightLayout::of(file).floor(limits.maxmem_bytes, limits.pin, for_weights);
    let most_blocks = plan.most_blocks(file, floor_bytes, &selection);
    let mut placer = plan.placer(file, selection, most_blocks);
    placer.set_memory(memory);
    placer.report(&placer.best(0), 0)
}

/// Divides the budget between a model and its draft model, so that neither can starve the other.
/// Returns what each must leave alone: the other's claim, and its share of the room for KV.
pub fn share_with_draft(
    models: [(&ModelFile, WorkerLimits); 2],
    budget: u64,
) -> Result<[u64; 2], String> {
    let claims = models.map(|(file, limits)| {
        let reserved = HostPlan::new(file.spec(), limits, budget).fixed_bytes;
        let room = budget.saturating_sub(reserved);
        Claim {
            digest: file.digest(),
            node: None,
            floor: WeightLayout::of(file).floor(limits.maxmem_bytes, limits.pin, room),
            reserved,
        }
    });
    let claimed = claimed_bytes(claims);
    let needed = claimed + budget / HEADROOM_DIVISOR;
    if needed <= budget {
        // Both then hold about the same number of tokens.
        let weights =
            models.map(|(file, limits)| kv_bytes_per_token(file.spec(), limits.kv_type).max(1));
        let each_token = (budget - claimed) / (weights[0] + weights[1]);
        let own = |index: usize| {
            claims[index].floor + claims[index].reserved + each_token * weights[index]
        };
        return Ok([0, 1].map(|index| budget.saturating_sub(own(index))));
    }
    Err(format!(
        "the model and its -draft need {} together, and the budget is {}; raise -host-mem, lower \
         -maxmem, or leave out -draft",
        size(needed),
        size(budget)
    ))
}

/// The experts that are on the host, or would go there to make room for KV.
fn movable_expert_bytes(file: &ModelFile, devices: &DeviceSelection) -> u64 {
    let layers = devices.settings.stated_host_experts().unwrap_or(usize::MAX);
    file.expert_bytes(0..layers)
}

impl HostPlan {
    /// `budget` is `-host-mem`.
    pub fn new(spec: &ModelSpec, limits: WorkerLimits, budget: u64) -> Self {
        let program = Program::new(&limits.part_in_use(spec), limits.context);
        let scratch_bytes = |tokens| cpu_scratch_bytes(&program, tokens, limits.threads);
        // An encoder takes each text in one step, and some models each tile beside their streams.
        let least = match spec.whole_tile_tokens() {
            _ if !spec.is_causal() => limits.context,
            0 => 1,
            tile => tile + limits.max_batch,
        };
        let usual = limits.max_batch + chunk_tokens(spec);
        let wanted_tokens = usual
            .min(limits.max_batch_tokens.unwrap_or(usize::MAX))
            .max(least);
        let mut tokens = wanted_tokens;
        while tokens > least.max(BLOCK_TOKENS)
            && scratch_bytes(tokens) as u64 > budget / SCRATCH_SHARE
        {
            tokens = least.max((tokens - 1) / BLOCK_TOKENS * BLOCK_TOKENS);
        }
        let chunk_tokens = if spec.is_causal() {
            chunk_tokens(spec).min(tokens)
        } else {
            tokens
        };
        let layout = &program.kv;
        let least_kv = layout.least_blocks() * layout.whole_block().block_bytes();
        let mut fixed_bytes = scratch_bytes(tokens) + program.vector_bytes() + least_kv;
        if limits.has_disk_cache {
            // An entry waits with all tokens up to it. A few more are being read or written.
            let waiting = |backlog: usize, bytes| (backlog + 4) * (bytes + 4 * limits.context);
            let entry = layout.paged_bytes();
            fixed_bytes += waiting(disk_cache_backlog(entry), entry);
            let checkpoint = layout.checkpoint_bytes();
            if checkpoint > 0 {
                fixed_bytes += waiting(checkpoint_backlog(checkpoint), checkpoint);
            }
        }
        Self {
            program: Arc::new(program),
            batch: BatchLimits {
                tokens,
                chunk_tokens,
            },
            wanted_tokens,
            fixed_bytes: fixed_bytes as u64,
            limits,
            budget,
        }
    }

    /// The KV blocks that `-kv-mem` pays for.
    pub fn stated_blocks(&self) -> Option<usize> {
        self.limits.kv_bytes.map(|bytes| self.blocks_in(bytes))
    }

    /// The most that the KV pool may grow to. `floor_bytes` is what the weights cannot give up.
    pub fn most_blocks(
        &self,
        file: &ModelFile,
        floor_bytes: u64,
        devices: &DeviceSelection,
    ) -> usize {
        let beside = |weight_bytes: u64| {
            let bytes = self.budget.saturating_sub(self.fixed_bytes + weight_bytes);
            self.blocks_in(bytes) + self.program.kv.least_blocks()
        };
        let unclaimed = beside(floor_bytes);
        let device_weights = file.weight_bytes() - movable_expert_bytes(file, devices);
        let on_devices = self.blocks_in(devices.own_bytes().saturating_sub(device_weights));
        if let Some(stated) = self.stated_blocks() {
            return stated.min(on_devices.max(unclaimed));
        }
        let spare = beside(
            file.weight_bytes()
                .min(self.limits.maxmem_bytes.unwrap_or(u64::MAX)),
        );
        let one_context = self.blocks_for(self.limits.context);
        // More than 32 contexts would only hoard old prompts.
        let useful = 32 * self.blocks_for(self.limits.context.max(2048));
        // A third of what the weights leave. Less than one context would refuse prompts for which
        // there is memory, so for that much, weights may give up half of what they can.
        let on_host = (spare / 3)
            .clamp(one_context, useful)
            .min(spare.max(unclaimed / 2))
            .min(unclaimed);
        on_host.max(on_devices.min(useful))
    }

    /// The same for one of several `workers`, which must all have room for their pools at once.
    pub fn most_blocks_among(
        &self,
        workers: usize,
        file: &ModelFile,
        floor_bytes: u64,
        devices: &DeviceSelection,
    ) -> usize {
        let alone = self.most_blocks(file, floor_bytes, devices);
        if workers == 1 || devices.own_bytes() > 0 {
            return alone;
        }
        let share = self.budget.saturating_sub(floor_bytes) / workers as u64;
        let room =
            self.blocks_in(share.saturating_sub(self.fixed_bytes)) + self.program.kv.least_blocks();
        let usual = (alone / workers).max(self.blocks_for(self.limits.context));
        self.stated_blocks().unwrap_or(usual).min(alone).min(room)
    }

    /// A placer that leaves the devices room for a start on a pool of `most_blocks`.
    pub fn placer(
        &self,
        file: &ModelFile,
        selection: DeviceSelection,
        most_blocks: usize,
    ) -> Placer {
        let usual = self.blocks_for(RESERVED_KV_TOKENS.min(self.limits.context));
        let least_blocks = self.stated_blocks().unwrap_or(usual).min(most_blocks);
        Placer::new(
            GpuFootprint::of(file, &self.program, self.batch),
            selection,
            least_blocks,
        )
    }

    fn blocks_in(&self, bytes: u64) -> usize {
        bytes as usize / self.program.kv.whole_block().block_bytes()
    }

    fn blocks_for(&self, tokens: usize) -> usize {
        self.program.kv.blocks_for(tokens, self.batch.chunk_tokens)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_trained_context_on_many_threads_keeps_whole_steps() {
        let spec = jitllm_container::seeded::shape("hybrid").unwrap();
        let plan = |context| {
            let limits = WorkerLimits {
                threads: 64,
                context,
                max_batch: 64,
                max_batch_tokens: None,
                kv_bytes: None,
                kv_type: KvType::F16,
                has_disk_cache: false,
                maxmem_bytes: None,
                pin: false,
                uses_prediction_head: false,
            };
            HostPlan::new(&spec, limits, 8 << 30)
        };
        assert_eq!(plan(256 << 10).batch.tokens, 64 + 256);
        assert_eq!(plan(256 << 10).fixed_bytes, plan(4 << 10).fixed_bytes);
    }
}
