//! One step on the device: one upload, one submission and one read-back. It allocates no buffer.

use std::ops::Range;

use jitllm_model::ops::Residual;
use jitllm_model::{Activations, Batch, LANES, Part, Rows};
use jitllm_planner::gpu::{HOST_LOGIT_ROWS, RESULT_BYTES, stream_width};
use wgpu::CommandEncoder;

use super::{GpuBackend, not_loaded};
use crate::Error;
use crate::head::{decode_result, encode_request};
use crate::pass::Pass;
use crate::plan::{Plan, StepInput};
use crate::recorder::Recorder;

/// The last step's requests that the host samples. Their logits go back a few rows at a time.
#[derive(Default)]
pub struct HostLogits {
    plan: Plan,
    pending: Option<Residual>,
    /// The indexes of all of the batch's requests, with the host's last.
    order: Vec<usize>,
    /// How many of those have been answered or handed over.
    done: usize,
}

impl HostLogits {
    /// The places in `order` of the next few.
    fn next_rows(&self) -> Range<usize> {
        self.done..self.order.len().min(self.done + HOST_LOGIT_ROWS)
    }
}

impl GpuBackend {
    pub(super) fn step(
        &mut self,
        segments: Range<usize>,
        batch: &Batch,
        activations: &mut Activations,
        forced_kernel: Option<usize>,
    ) -> Result<(), Error> {
        self.device.check()?;
        let samples = segments.contains(&self.program.head());
        let mut order: Vec<_> = if samples {
            (0..batch.requests.len()).collect()
        } else {
            Vec::new()
        };
        order.sort_by_key(|index| batch.requests[*index].processor.is_some());
        let on_device = order.partition_point(|index| batch.requests[*index].processor.is_none());

        let mut encoder = self.device.encoder();
        let plan = self.upload(&mut encoder, batch, activations, &order, on_device)?;
        self.host_logits = HostLogits {
            plan,
            pending: None,
            order,
            done: on_device,
        };
        self.record(&mut encoder, batch.part, segments, forced_kernel)?;

        let stride = stream_width(&self.program);
        let result_bytes = usize::from(samples) * on_device.max(1) * RESULT_BYTES;
        let has_stream = !samples || self.program.predicts();
        let stream_bytes = usize::from(has_stream) * 4 * batch.tokens.len() * stride;
        let logit_bytes = self.logit_bytes();
        let bytes = self.copy_back(
            &mut encoder,
            &[
                ("results", result_bytes),
                ("stream", stream_bytes),
                ("logits", logit_bytes),
            ],
        );
        let upload = &self.pool.as_ref().ok_or_else(not_loaded)?.upload;
        self.device.submit(
            encoder,
            &[(&self.read_back, bytes), (upload, upload.size() as usize)],
        )?;

        let vocab_size = self.program.vocab_size;
        self.device.read(&self.read_back, bytes, |bytes| {
            let (result, rest) = bytes.split_at(result_bytes);
            let (stream, logits) = rest.split_at(stream_bytes);
            if !samples {
                return copy_rows(stream, stride, &mut activations.stream, self.program.width);
            }
            copy_rows(stream, stride, &mut activations.states, self.program.width);
            let answered = &self.host_logits.order[..on_device];
            for (index, result) in answered.iter().zip(result.chunks_exact(RESULT_BYTES)) {
                activations.outputs[*index] =
                    decode_result(&batch.requests[*index], vocab_size, result);
            }
            hand_over(&mut self.host_logits, logits, vocab_size, activations);
        })?;
        match &mut self.timer {
            Some(timer) => timer.collect(&self.device),
            None => Ok(()),
        }
    }

    /// Hands the host more rows of the last step's logits, if there are more. That takes a
    /// submission.
    pub fn next_logits(&mut self, activations: &mut Activations) -> Result<(), Error> {
        let rows = self.host_logits.next_rows();
        let Some(head) = self.head.as_ref().filter(|_| !rows.is_empty()) else {
            return Ok(());
        };
        let mut encoder = self.device.encoder();
        let mut pass = Pass {
            recorder: Recorder::new(&mut encoder, None),
            plan: &self.host_logits.plan,
            pending: self.host_logits.pending,
            forced_kernel: None,
        };
        head.record_logits(&mut pass, rows);
        drop(pass);
        let bytes = self.copy_back(&mut encoder, &[("logits", self.logit_bytes())]);
        self.device.submit(encoder, &[(&self.read_back, bytes)])?;
        self.device.read(&self.read_back, bytes, |logits| {
            hand_over(
                &mut self.host_logits,
                logits,
                self.program.vocab_size,
                activations,
            );
        })
    }

    /// Sends the residual stream and the plan. The first `on_device` of `order` are sampled there.
    fn upload(
        &mut self,
        encoder: &mut CommandEncoder,
        batch: &Batch,
        activations: &Activations,
        order: &[usize],
        on_device: usize,
    ) -> Result<Plan, Error> {
        let program = &self.program;
        let pool = self.pool.as_ref().ok_or_else(not_loaded)?;
        self.words.clear();
        for row in 0..batch.tokens.len() {
            let values = &activations.stream.row(row)[..program.width];
            self.words.extend(bytemuck::cast_slice::<_, u32>(values));
            self.words.resize((row + 1) * stream_width(program), 0);
        }
        let encode = |index: &usize| {
            let request = &batch.requests[*index];
            encode_request(request, request.uniform(), program.vocab_size)
        };
        let input = StepInput {
            chunks: &batch.chunks,
            token_inputs: &activations.token_inputs,
            output_rows: &order
                .iter()
                .map(|index| batch.output_rows[*index])
                .collect::<Vec<_>>(),
            requests: &order[..on_device].iter().map(encode).collect::<Vec<_>>(),
        };
        let plan = Plan::write(&self.plan_shape, &program.kv, &input, &mut self.words);
        self.device
            .fill(&pool.upload, bytemuck::cast_slice(&self.words))?;
        let parts = [
            (0..plan.words.start, self.buffers.get("stream")),
            (plan.words.clone(), self.buffers.get("plan")),
            (plan.tables.clone(), &pool.tables),
        ];
        for (words, buffer) in parts {
            encoder.copy_buffer_to_buffer(
                &pool.upload,
                4 * words.start as u64,
                buffer,
                0,
                4 * words.len() as u64,
            );
        }
        Ok(plan)
    }

    fn record(
        &mut self,
        encoder: &mut CommandEncoder,
        part: Part,
        segments: Range<usize>,
        forced_kernel: Option<usize>,
    ) -> Result<(), Error> {
        let pool = self.pool.as_mut().ok_or_else(not_loaded)?;
        let mut pass = Pass {
            recorder: Recorder::new(encoder, self.timer.as_mut()),
            plan: &self.host_logits.plan,
            pending: None,
            forced_kernel,
        };
        pool.record_copies(&mut pass.recorder);
        for op in self
            .segments
            .range((part, segments.start)..(part, segments.end))
            .flat_map(|(_, ops)| ops)
        {
            op.record(&mut pass);
        }
        if segments.contains(&self.program.head()) {
            let head = self.head.as_ref().ok_or_else(not_loaded)?;
            head.record_samples(&mut pass, self.host_logits.done);
            let for_host = self.host_logits.next_rows();
            if !for_host.is_empty() {
                head.record_logits(&mut pass, for_host);
            }
        } else {
            let tokens = pass.plan.tokens;
            self.last_addition
                .as_ref()
                .ok_or_else(not_loaded)?
                .record(&mut pass, 0, tokens);
        }
        self.host_logits.pending = pass.pending;
        self.dispatches = pass.recorder.dispatches;
        Ok(())
    }

    /// The size of the host's next rows of logits.
    fn logit_bytes(&self) -> usize {
        self.host_logits.next_rows().len() * 4 * self.program.vocab_size.next_multiple_of(LANES)
    }

    /// Copies the starts of some buffers to the read-back, end to end. Returns their size.
    fn copy_back(&self, encoder: &mut CommandEncoder, parts: &[(&str, usize)]) -> usize {
        let mut offset = 0;
        for &(name, bytes) in parts.iter().filter(|(_, bytes)| *bytes > 0) {
            let source = self.buffers.get(name);
            encoder.copy_buffer_to_buffer(source, 0, &self.read_back, offset as u64, bytes as u64);
            offset += bytes;
        }
        offset
    }
}

fn hand_over(
    host: &mut HostLogits,
    logits: &[u8],
    vocab_size: usize,
    activations: &mut Activations,
) {
    let rows = host.next_rows();
    copy_rows(
        logits,
        vocab_size.next_multiple_of(LANES),
        &mut activations.logits,
        vocab_size,
    );
    activations.unsampled.extend(&host.order[rows.clone()]);
    host.done = rows.end;
}

/// From rows of `stride` floats, of which `width` matter.
fn copy_rows(bytes: &[u8], stride: usize, rows: &mut Rows, width: usize) {
    for (index, bytes) in bytes.chunks_exact(4 * stride).enumerate() {
        let row = &mut rows.row_mut(index)[..width];
        bytemuck::cast_slice_mut(row).copy_from_slice(&bytes[..4 * width]);
    }
}
