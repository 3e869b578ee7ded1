//! Reads the device's clock between dispatches, for the time that each kernel takes.

use std::time::Duration;

use wgpu::{Buffer, BufferUsages as Usage};

use crate::Error;
use crate::device::Device;

/// The most that a query set holds.
const STAMPS: u32 = 4096;

pub struct Timer {
    queries: wgpu::QuerySet,
    resolved: Buffer,
    readable: Buffer,
    /// What ended at each stamp, or `None` where a submission began.
    names: Vec<Option<&'static str>>,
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

    pub fn stamp(&mut self, pass: &mut wgpu::ComputePass, name: Option<&'static str>) {
        if self.names.len() < STAMPS as usize {
            pass.write_timestamp(&self.queries, self.names.len() as u32);
            self.names.push(name);
        }
    }

    /// Adds what has just run to the totals.
    pub fn collect(&mut self, device: &Device) -> Result<(), Error> {
        if self.names.is_empty() {
            return Ok(());
        }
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
            let Some(name) = name else { continue };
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
