//! Decides how many of a job's items a thread of the pool takes at a time.

/// How much a thread gets done, as a share of an even part. An efficiency core, or one that another
/// process uses too, finds that out here and takes less at a time, so that nobody waits for it.
pub(crate) struct Pace(f32);

impl Pace {
    pub const FULL: Self = Self(1.0);
    const LEAST: f32 = 0.125;
    /// Smaller parts say little about a thread's speed.
    const TELLING_PART: u32 = 4;

    /// Half of what it expects still to do, so that all threads finish together. Beyond that it
    /// takes a little at a time, since others may be helping with the same part.
    pub fn claim(&self, left: u32, finished: u32, even_part: u32) -> u32 {
        let expected = self.0 * even_part as f32;
        let wanted = ((expected - finished as f32) / 2.0).max(expected / 16.0);
        (wanted.ceil() as u32).clamp(1, left.div_ceil(2))
    }

    pub fn note(&mut self, finished: u32, even_part: u32) {
        // A thread that came too late for any item may only have been asleep.
        if even_part >= Self::TELLING_PART && finished > 0 {
            let share = finished as f32 / even_part as f32;
            // Too large a claim holds up all threads, and too small a one costs next to nothing.
            let weight = if share < self.0 { 0.5 } else { 0.125 };
            self.0 = (self.0 + (share - self.0) * weight).clamp(Self::LEAST, 1.0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Plays one job of 200 items for each thread, and returns its time over the least possible.
    fn play(speeds: &[f32], paces: &mut [Pace]) -> f32 {
        const PART: u32 = 200;
        let threads = speeds.len();
        let mut left = vec![PART; threads];
        let mut finished = vec![0; threads];
        let clock = |finished: &[u32], thread: usize| finished[thread] as f32 / speeds[thread];
        loop {
            let earlier = |a: &_, b: &_| clock(&finished, *a).total_cmp(&clock(&finished, *b));
            let thread = (0..threads).min_by(earlier).unwrap();
            let mut parts = (thread..threads).chain(0..thread);
            let Some(part) = parts.find(|part| left[*part] > 0) else {
                break;
            };
            let claim = paces[thread].claim(left[part], finished[thread], PART);
            left[part] -= claim;
            finished[thread] += claim;
        }
        for (pace, finished) in paces.iter_mut().zip(&finished) {
            pace.note(*finished, PART);
        }
        let ends = (0..threads).map(|thread| clock(&finished, thread));
        ends.fold(0.0, f32::max) * speeds.iter().sum::<f32>() / (PART as f32 * threads as f32)
    }

    #[test]
    fn slow_cores_soon_stop_holding_up_a_job() {
        let speeds = [1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 0.25, 0.25];
        let mut paces = speeds.map(|_| Pace::FULL);
        let times: Vec<_> = (0..40).map(|_| play(&speeds, &mut paces)).collect();
        assert!(times[0] > 1.5, "{times:?}");
        assert!(times[10..].iter().all(|time| *time < 1.06), "{times:?}");
    }
}
