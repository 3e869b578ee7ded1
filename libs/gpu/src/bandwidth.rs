//! Measures how fast a device reads its own memory, which is the limit of decoding.

use crate::Error;
use crate::device::Device;
use crate::recorder::Recorder;

/// Well above the largest cache of any GPU.
const BUFFER_BYTES: u64 = 1 << 30;
const GROUP_BYTES: usize = 16 * 256 * 16;
/// A run must last this long for the submission not to count.
const TELLING_SECONDS: f64 = 0.1;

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
    let mut recorder = Recorder::default();
    recorder.run("read", &kernel, &[], [groups, 1]);
    let time = |passes| recorder.time(&device, passes);
    time(1)?;
    let passes = ((TELLING_SECONDS / time(1)?).ceil() as usize).clamp(1, 150);
    let best = time(passes)?.min(time(passes)?).min(time(passes)?);
    Ok((groups * GROUP_BYTES) as f64 / best)
}
