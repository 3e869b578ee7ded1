//! Records a step's dispatches, and on request the time that each takes.

use std::time::Duration;

use wgpu::{Buffer, BufferUsages as Usage};

use crate::Error;
use crate::device::Device;
use crate::kernel::{ARGUMENT_WORDS, BoundKernel};

/// The most that a query set holds.
const STAMPS: u32 = 4096;

pub struct Recorder<'a> {
    pass: wgpu::ComputePass<'a>,
    timer: Option<&'a mut Timer>,
    pub dispatches: usize,
}

impl<'a> Recorder<'a> {
    pub fn new(encoder: &'a mut wgpu::CommandEncoder, timer: Option<&'a mut Timer>) -> Self {
        let mut recorder = Self {
            pass: encoder.begin_compute_pass(&Default::default()),
            timer,
            dispatches: 0,
        };
        recorder.stamp("");
        recorder
    }

    pub fn run(
        &mut self,
        name: &'static str,
        kernel: &BoundKernel,
        arguments: &[usize],
        [x, y]: [usize; 2],
    ) {
        let words: [u32; ARGUMENT_WORDS] =
            std::array::from_fn(|word| arguments.get(word).map_or(0, |value| *value as u32));
        self.pass.set_pipeline(&kernel.pipeline);
        self.pass.set_bind_group(0, &kernel.group, &[]);
        self.pass.set_immediates(0, bytemuck::cast_slice(&words));
        self.pass.dispatch_workgroups(x as u32, y as u32, 1);
        self.dispatches += 1;
        self.stamp(name);
    }

    fn stamp(&mut self, name: &'static str) {
        if let Some(timer) = self
            .timer
            .as_mut()
            .filter(|timer| timer.names.len() < STAMPS as usize)
        {
            self.pass
                .write_timestamp(&timer.queries, timer.names.len() as u32);
            timer.names.push(name);
        }
    }
}

pub struct Timer {
    queries: wgpu::QuerySet,
    resolved: Buffer,
    readable: Buffer,
    /// What ended at each stamp of the step.
    names: Vec<&'static str>,
    pub totals: Vec<(&'static str, Duration)>,
}

impl Timer {
    /// `None` if the device has no clock that a pass can read.
    pub fn new(device: &Device) -> Result<Option<Self>, Error> {
        if !device
            .raw
            .features()
            .contains(wgpu::Features::TIMESTAMP_QUERY_INSIDE_PASSES)
        {
            return Ok(None);
        }
        let descriptor = wgpu::QuerySetDescriptor {
            label: None,
            ty: wgpu::QueryType::Timestamp,
            count: STAMPS,
        };
        Ok(Some(Self {
            queries: device.raw.create_query_set(&descriptor),
            resolved: device
                .allocate(8 * STAMPS as usize, Usage::QUERY_RESOLVE | Usage::COPY_SRC)?,
            readable: device.allocate(8 * STAMPS as usize, Usage::MAP_READ | Usage::COPY_DST)?,
            names: Vec::new(),
            totals: Vec::new(),
        }))
    }

    /// Adds the step that has just run to the totals.
    pub fn collect(&mut self, device: &Device) -> Result<(), Error> {
        let mut encoder = device.encoder();
        let names = std::mem::take(&mut self.names);
        let bytes = 8 * names.len();
        encoder.resolve_query_set(&self.queries, 0..names.len() as u32, &self.resolved, 0);
        encoder.copy_buffer_to_buffer(&self.resolved, 0, &self.readable, 0, bytes as u64);
        device.submit(encoder, &[(&self.readable, bytes)])?;
        let ticks: Vec<u64> = device.read(&self.readable, bytes, |bytes| {
            bytes
                .as_chunks()
                .0
                .iter()
                .copied()
                .map(u64::from_le_bytes)
                .collect()
        })?;
        let nanoseconds = f64::from(device.queue.get_timestamp_period());
        for (name, ticks) in names[1..].iter().zip(ticks.windows(2)) {
            let time = Duration::from_nanos(
                (ticks[1].saturating_sub(ticks[0]) as f64 * nanoseconds) as u64,
            );
            match self.totals.iter_mut().find(|(known, _)| known == name) {
                Some((_, total)) => *total += time,
                None => self.totals.push((name, time)),
            }
        }
        Ok(())
    }
}
