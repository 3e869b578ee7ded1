//! Lists dispatches, and hands them to the device in submissions of bounded work.

use jitllm_planner::gpu::MOST_FLOP;
use wgpu::CommandEncoder;

use crate::Error;
use crate::device::Device;
use crate::kernel::{ARGUMENT_WORDS, BoundKernel};
use crate::timer::Timer;

const MOST_DISPATCHES: usize = 150;
/// The device is idle while the first submission is recorded, so that one is short. Each next one
/// is twice as long.
const FIRST_DISPATCHES: usize = 24;
/// A step of no more than this is not worth a second submission.
const UNSPLIT_DISPATCHES: usize = 64;

pub struct Dispatch {
    pub label: &'static str,
    kernel: BoundKernel,
    arguments: [u32; ARGUMENT_WORDS],
    pub workgroups: [usize; 3],
    /// Only products and attention count theirs.
    pub flop: usize,
}

#[derive(Default)]
pub struct Recorder {
    pub dispatches: Vec<Dispatch>,
}

impl Recorder {
    pub fn run(
        &mut self,
        label: &'static str,
        kernel: &BoundKernel,
        arguments: &[usize],
        [x, y]: [usize; 2],
    ) {
        self.run_counted(label, kernel, arguments, [x, y, 1], 0);
    }

    pub fn run_counted(
        &mut self,
        label: &'static str,
        kernel: &BoundKernel,
        arguments: &[usize],
        workgroups: [usize; 3],
        flop: usize,
    ) {
        let word = |index| arguments.get(index).map_or(0, |value| *value as u32);
        self.dispatches.push(Dispatch {
            label,
            kernel: kernel.clone(),
            arguments: std::array::from_fn(word),
            workgroups,
            flop,
        });
    }

    pub fn submissions(&self) -> Vec<&[Dispatch]> {
        let mut all = Vec::new();
        let mut rest = &self.dispatches[..];
        let mut most = match rest.len() {
            ..=UNSPLIT_DISPATCHES => UNSPLIT_DISPATCHES,
            _ => FIRST_DISPATCHES,
        };
        while !rest.is_empty() {
            let mut flop = 0;
            let fitting = rest.iter().take(most).take_while(|dispatch| {
                flop += dispatch.flop;
                flop <= MOST_FLOP
            });
            let (own, later) = rest.split_at(fitting.count().max(1));
            all.push(own);
            rest = later;
            most = MOST_DISPATCHES.min(2 * most);
        }
        all
    }

    /// Follows the commands in `encoder`. Each submission runs while the next is recorded, and the
    /// last is left in `encoder` for the caller to submit.
    pub fn encode(
        &mut self,
        device: &Device,
        encoder: &mut CommandEncoder,
        mut timer: Option<&mut Timer>,
    ) -> Result<(), Error> {
        for (index, dispatches) in self.submissions().into_iter().enumerate() {
            if index > 0 {
                device.start(std::mem::replace(encoder, device.encoder()).finish())?;
            }
            encode_pass(dispatches, encoder, timer.as_deref_mut());
        }
        self.dispatches.clear();
        Ok(())
    }

    /// Runs them, and waits.
    pub fn submit(&mut self, device: &Device) -> Result<(), Error> {
        let mut encoder = device.encoder();
        self.encode(device, &mut encoder, None)?;
        device.submit(encoder, &[])
    }

    /// The seconds that they take on the device, each time of `repeats` in one submission.
    pub fn time(&self, device: &Device, repeats: usize) -> Result<f64, Error> {
        let mut encoder = device.encoder();
        for _ in 0..repeats {
            encode_pass(&self.dispatches, &mut encoder, None);
        }
        Ok(device.time(encoder)?.as_secs_f64() / repeats as f64)
    }
}

fn encode_pass(
    dispatches: &[Dispatch],
    encoder: &mut CommandEncoder,
    mut timer: Option<&mut Timer>,
) {
    let mut pass = encoder.begin_compute_pass(&Default::default());
    if let Some(timer) = &mut timer {
        timer.stamp(&mut pass, None);
    }
    for dispatch in dispatches {
        let [x, y, z] = dispatch.workgroups.map(|count| count as u32);
        pass.set_pipeline(&dispatch.kernel.pipeline);
        pass.set_bind_group(0, &dispatch.kernel.group, &[]);
        pass.set_immediates(0, bytemuck::cast_slice(&dispatch.arguments));
        pass.dispatch_workgroups(x, y, z);
        if let Some(timer) = &mut timer {
            timer.stamp(&mut pass, Some(dispatch.label));
        }
    }
}
