//! Measures how fast a device reads its own memory, which is the limit of decoding.

use std::time::{Duration, Instant};

use crate::Error;
use crate::device::Device;
use crate::recorder::Recorder;

/// Well above the largest cache of any GPU.
const BUFFER_BYTES: u64 = 1 << 30;
const GROUP_BYTES: usize = 16 * 256 * 16;
/// A run must last this long for the submission not to count.
const TELLING_TIME: Duration = Duration::from_millis(100);

/// Bytes a second that a kernel reads from the memory of the adapter with this index.
pub fn read_bandwidth(index: usize) -> Result<f64, Error> {
    let device = Device::open(index)?;
    let bytes = BUFFER_BYTES
        .min(device.adapter.binding_bytes)
        .min(device.adapter.usable_bytes() / 2);
    let groups = (bytes as usize / GROUP_BYTES).max(1);
    let weights = device.storage(groups * GROUP_BYTES)?;
    let out = device.storage(16)?;
    let kernel = device.bind("read", Vec::new(), &[("weights", &weights), ("out", &out)])?;
    let time = |passes: usize| {
        let mut encoder = device.encoder();
        let began = Instant::now();
        let mut recorder = Recorder::new(&mut encoder, None);
        for _ in 0..passes {
            recorder.run("read", &kernel, &[], [groups, 1]);
        }
        drop(recorder);
        device.submit(encoder, &[]).map(|()| began.elapsed())
    };
    time(1)?;
    let passes = (TELLING_TIME.div_duration_f64(time(1)?).ceil() as usize).clamp(1, 1000);
    let best = time(passes)?.min(time(passes)?).min(time(passes)?);
    Ok((passes * groups * GROUP_BYTES) as f64 / best.as_secs_f64())
}
