//! Carries a step's data to the device and back, through two buffers that the host can map.

use std::ops::Range;

use wgpu::Buffer;

use crate::Error;
use crate::buffers::Buffers;
use crate::device::Device;
use crate::recorder::Recorder;
use crate::timer::Timer;

/// Host memory that is kept from step to step.
#[derive(Default)]
pub struct Staging {
    /// All that is waiting to be sent.
    words: Vec<u32>,
    part: Vec<u32>,
}

pub struct Transfer<'a> {
    device: &'a Device,
    pub buffers: &'a Buffers,
    upload: &'a Buffer,
    read_back: &'a Buffer,
    staging: &'a mut Staging,
    timer: Option<&'a mut Timer>,
    /// Which of the staged words go to which buffer.
    parts: Vec<(Range<usize>, &'a Buffer)>,
    /// All that have run.
    pub dispatches: usize,
}

impl<'a> Transfer<'a> {
    pub fn new(
        device: &'a Device,
        buffers: &'a Buffers,
        [upload, read_back]: [&'a Buffer; 2],
        staging: &'a mut Staging,
        timer: Option<&'a mut Timer>,
    ) -> Self {
        staging.words.clear();
        Self {
            device,
            buffers,
            upload,
            read_back,
            staging,
            timer,
            parts: Vec::new(),
            dispatches: 0,
        }
    }

    /// What `write` makes will be at the start of `buffer` before the next run's first dispatch.
    pub fn send<T>(&mut self, buffer: &'a Buffer, write: impl FnOnce(&mut Vec<u32>) -> T) -> T {
        let Staging { words, part } = self.staging;
        part.clear();
        let result = write(part);
        self.parts
            .push((words.len()..words.len() + part.len(), buffer));
        words.extend_from_slice(part);
        result
    }

    /// Runs what has been recorded. `take` gets so many bytes of each wanted buffer, end to end.
    pub fn run<T>(
        &mut self,
        recorder: &mut Recorder,
        wanted: &[(&str, usize)],
        take: impl FnOnce(&[u8]) -> T,
    ) -> Result<T, Error> {
        let device = self.device;
        let mut encoder = device.encoder();
        device.fill(self.upload, bytemuck::cast_slice(&self.staging.words))?;
        self.staging.words.clear();
        for (words, buffer) in self.parts.drain(..) {
            let [start, len] = [words.start, words.len()].map(|words| 4 * words as u64);
            encoder.copy_buffer_to_buffer(self.upload, start, buffer, 0, len);
        }
        self.dispatches += recorder.dispatches.len();
        recorder.encode(device, &mut encoder, self.timer.as_deref_mut())?;
        let mut total = 0;
        for &(name, bytes) in wanted.iter().filter(|(_, bytes)| *bytes > 0) {
            let source = self.buffers.get(name);
            encoder.copy_buffer_to_buffer(source, 0, self.read_back, total as u64, bytes as u64);
            total += bytes;
        }
        let maps = [
            (self.read_back, total),
            (self.upload, self.upload.size() as usize),
        ];
        device.submit(encoder, &maps)?;
        let result = device.read(self.read_back, total, take)?;
        if let Some(timer) = &mut self.timer {
            timer.collect(device)?;
        }
        Ok(result)
    }
}
