//! One step on the device. It waits once, and once more for each layer whose experts are on the
//! host. It allocates no buffer.

use std::ops::Range;

use jitllm_model::ops::ExpertBank;
use jitllm_model::{Activations, Batch, Program, RoutedRows, Rows};
use jitllm_planner::gpu::{RESULT_BYTES, stream_width};

use super::transfer::Transfer;
use super::{ExpertHost, GpuBackend, not_loaded};
use crate::Error;
use crate::head::Head;
use crate::ops::LoadedOp;
use crate::pass::Pass;
use crate::plan::{Plan, StepInput, write_tables};
use crate::requests::{decode_result, write_requests};
use crate::work::Width;

struct Step<'a> {
    program: &'a Program,
    batch: &'a Batch<'a>,
    activations: &'a mut Activations,
    pass: Pass,
    transfer: Transfer<'a>,
}

impl GpuBackend {
    pub(super) fn step(
        &mut self,
        segments: Range<usize>,
        batch: &Batch,
        activations: &mut Activations,
        host: &mut ExpertHost,
        forced_width: Option<Width>,
    ) -> Result<(), Error> {
        self.device.check()?;
        let program = &*self.program;
        let pool = self.pool.as_mut().ok_or_else(not_loaded)?;
        let mut pass = Pass::new(&self.device, Plan::default());
        pass.tiling.forced_width = forced_width;
        pool.record_copies(&mut pass.recorder);
        let mut transfer = Transfer::new(
            &self.device,
            &self.buffers,
            [&pool.upload, &self.read_back],
            &mut self.staging,
            self.timer.as_mut(),
        );
        let input = StepInput {
            chunks: &batch.chunks,
            token_inputs: &activations.token_inputs,
            output_rows: &batch.output_rows,
        };
        pass.plan = transfer.send(self.buffers.get("plan"), |words| {
            Plan::write(&self.plan_shape, &input, words)
        })?;
        transfer.send(&pool.tables, |words| {
            write_tables(&program.kv, &batch.chunks, words);
        })?;
        let mut step = Step {
            program,
            batch,
            activations,
            pass,
            transfer,
        };
        step.send_stream()?;

        let own = (batch.part, segments.start)..(batch.part, segments.end);
        for op in self.segments.range(own).flat_map(|(_, ops)| ops) {
            match op {
                LoadedOp::HostExperts(bank) => step.visit_host(bank, host)?,
                _ => op.record(&mut step.pass),
            }
        }
        if segments.contains(&program.head()) {
            step.sample(self.head.as_ref().ok_or_else(not_loaded)?)?;
        } else {
            let addition = self.last_addition.as_ref().ok_or_else(not_loaded)?;
            addition.record(&mut step.pass, 0, batch.tokens.len());
            step.hand_on()?;
        }
        self.dispatches = step.transfer.dispatches;
        Ok(())
    }
}

impl Step<'_> {
    fn stream_bytes(&self) -> usize {
        4 * self.batch.tokens.len() * stream_width(self.program)
    }

    fn send_stream(&mut self) -> Result<(), Error> {
        let stream = self.transfer.buffers.get("stream");
        let row = |index| &self.activations.stream.row(index)[..self.program.width];
        let rows = (0..self.batch.tokens.len()).map(row);
        self.transfer
            .send_rows(stream, rows, stream_width(self.program))
    }

    /// Takes the input and the routes to the host, and the experts' sums back as the output.
    fn visit_host(&mut self, bank: &ExpertBank, host: &mut ExpertHost) -> Result<(), Error> {
        let input_bytes = self.stream_bytes();
        let route_bytes = 8 * self.batch.tokens.len() * bank.experts.used;
        let wanted = [("input", input_bytes), ("routes", route_bytes)];
        let (mut rows, routes) = self
            .transfer
            .run(&mut self.pass.recorder, &wanted, |bytes| {
                let (input, routes) = bytes.split_at(input_bytes);
                let input = input.as_chunks().0.iter().copied().map(f32::from_le_bytes);
                (Vec::from_iter(input), decode_routes(routes))
            })?;
        if routes
            .iter()
            .any(|(expert, _)| *expert >= bank.experts.count)
        {
            let why = "it chose an expert that does not exist";
            return Err(Error::DeviceFailed(why.into()));
        }
        let routed = RoutedRows {
            rows: &mut rows,
            stride: stream_width(self.program),
            routes: &routes,
        };
        host(bank, routed, self.activations)?;
        let output = self.transfer.buffers.get("output");
        let stride = stream_width(self.program);
        self.transfer.send_rows(output, rows.chunks(stride), stride)
    }

    /// Requests with more edits than their buffer holds take a wait for each filling.
    fn sample(&mut self, head: &Head) -> Result<(), Error> {
        let program = self.program;
        let requests = &self.batch.requests;
        let buffer = self.transfer.buffers.get("requests");
        let room = buffer.size() as usize / 4;
        let mut done = 0;
        while done < requests.len() {
            if done > 0 {
                let wanted = [("results", RESULT_BYTES)];
                self.transfer
                    .run(&mut self.pass.recorder, &wanted, |_| ())?;
            }
            let rest = requests[done..].iter().map(|one| (one, one.uniform()));
            let count = self.transfer.send(buffer, |words| {
                write_requests(rest, program.vocab_size, room, words)
            })?;
            head.record(&mut self.pass, done..done + count);
            done += count;
        }
        let result_bytes = requests.len().max(1) * RESULT_BYTES;
        let state_bytes = usize::from(program.predicts()) * self.stream_bytes();
        let wanted = [("results", result_bytes), ("stream", state_bytes)];
        self.transfer
            .run(&mut self.pass.recorder, &wanted, |bytes| {
                let (results, states) = bytes.split_at(result_bytes);
                copy_stream(states, program, &mut self.activations.states);
                let answers = requests.iter().zip(results.chunks_exact(RESULT_BYTES));
                for ((request, result), output) in answers.zip(&mut self.activations.outputs) {
                    *output = decode_result(request, program.vocab_size, result);
                }
            })
    }

    /// Brings the residual stream back, for the next backend.
    fn hand_on(&mut self) -> Result<(), Error> {
        let wanted = [("stream", self.stream_bytes())];
        self.transfer
            .run(&mut self.pass.recorder, &wanted, |bytes| {
                copy_stream(bytes, self.program, &mut self.activations.stream);
            })
    }
}

fn decode_routes(bytes: &[u8]) -> Vec<(usize, f32)> {
    let pairs = bytes.as_chunks::<4>().0.as_chunks().0.iter();
    pairs
        .map(|[expert, weight]| {
            (
                u32::from_le_bytes(*expert) as usize,
                f32::from_le_bytes(*weight),
            )
        })
        .collect()
}

fn copy_stream(bytes: &[u8], program: &Program, rows: &mut Rows) {
    for (index, bytes) in bytes.chunks_exact(4 * stream_width(program)).enumerate() {
        let row = &mut rows.row_mut(index)[..program.width];
        bytemuck::cast_slice_mut(row).copy_from_slice(&bytes[..4 * program.width]);
    }
}
