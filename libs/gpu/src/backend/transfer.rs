//! Carries a step's data to the device and back, through two buffers that the host can map.

use std::ops::Range;

use wgpu::Buffer;

use crate::Error;
use crate::buffers::Buffers;
use crate::device::Device;
use crate::recorder::Recorder;
use crate::timer::Timer;

pub struct Transfer<'a> {
    device: &'a Device,
    pub buffers: &'a Buffers,
    upload: &'a Buffer,
    read_back: &'a Buffer,
    /// Host memory that is kept from step to step.
    words: &'a mut Vec<u32>,
    timer: Option<&'a mut Timer>,
    /// Which bytes of `upload` go to which buffer.
    parts: Vec<(Range<usize>, &'a Buffer)>,
    /// All that have run.
    pub dispatches: usize,
}

impl<'a> Transfer<'a> {
    pub fn new(
        device: &'a Device,
        buffers: &'a Buffers,
        [upload, read_back]: [&'a Buffer; 2],
        words: &'a mut Vec<u32>,
        timer: Option<&'a mut Timer>,
    ) -> Self {
        Self {
            device,
            buffers,
            upload,
            read_back,
            words,
            timer,
            parts: Vec::new(),
            dispatches: 0,
        }
    }

    /// What `write` makes will be at the start of `buffer` before the next run's first dispatch.
    pub fn send<T>(
        &mut self,
        buffer: &'a Buffer,
        write: impl FnOnce(&mut Vec<u32>) -> T,
    ) -> Result<T, Error> {
        self.words.clear();
        let result = write(self.words);
        let part = self.add_part(buffer, 4 * self.words.len());
        let bytes = bytemuck::cast_slice(self.words);
        self.device.fill(self.upload, part, [bytes], bytes.len())?;
        Ok(result)
    }

    /// The same for rows that start `stride` floats apart there. A prompt's are megabytes, so they
    /// are copied only once.
    pub fn send_rows<'r>(
        &mut self,
        buffer: &'a Buffer,
        rows: impl ExactSizeIterator<Item = &'r [f32]>,
        stride: usize,
    ) -> Result<(), Error> {
        let part = self.add_part(buffer, 4 * stride * rows.len());
        let rows = rows.map(bytemuck::cast_slice);
        self.device.fill(self.upload, part, rows, 4 * stride)
    }

    fn add_part(&mut self, buffer: &'a Buffer, bytes: usize) -> Range<usize> {
        let end = self.parts.last().map_or(0, |(part, _)| part.end);
        let start = end.next_multiple_of(wgpu::MAP_ALIGNMENT as usize);
        self.parts.push((start..start + bytes, buffer));
        start..start + bytes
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
        self.upload.unmap();
        for (part, buffer) in self.parts.drain(..) {
            let [start, len] = [part.start, part.len()].map(|bytes| bytes as u64);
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
