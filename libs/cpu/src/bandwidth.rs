//! How fast these cores read memory, which is the limit of decoding.

use std::hint::black_box;
use std::io;
use std::time::Instant;

use jitllm_sys::mapping::{HUGE_PAGE, Mapping};
use jitllm_sys::pool::Pool;

use crate::Cpu;
use crate::simd::{Kernel, Simd, prefetch};

impl Cpu {
    /// The best of a few passes over `bytes` of memory, in bytes a second. Some CPUs are fastest with one
    /// stream for each core and some with several, so both are tried.
    pub fn read_bandwidth(self, pool: &mut Pool, bytes: usize) -> io::Result<f64> {
        let mut memory = Mapping::anonymous(bytes)?;
        // Untouched pages would all be the one page of zeros.
        pool.for_each(memory.chunks_mut(HUGE_PAGE), |chunk, _| chunk.fill(1));
        let mut pass = |read: fn(Self, &[u8]) -> f32| {
            let began = Instant::now();
            pool.for_each(memory.chunks(HUGE_PAGE), |chunk, _| {
                _ = black_box(read(self, chunk))
            });
            memory.len() as f64 / began.elapsed().as_secs_f64()
        };
        let both = |_| {
            pass(|cpu, chunk| cpu.run(Read::<1, 8192>(chunk)))
                .max(pass(|cpu, chunk| cpu.run(Read::<4, 512>(chunk))))
        };
        Ok((0..5).map(both).fold(0.0, f64::max))
    }
}

/// Reads in some streams at once, each of them `DISTANCE` bytes behind its prefetches.
struct Read<'a, const STREAMS: usize, const DISTANCE: usize>(&'a [u8]);

impl<const STREAMS: usize, const DISTANCE: usize> Kernel for Read<'_, STREAMS, DISTANCE> {
    type Output = f32;

    #[inline(always)]
    fn run<S: Simd>(self, s: S) -> f32 {
        let lines = self.0.as_chunks().0;
        let mut sum = s.splat_int(0);
        let length = lines.len() / STREAMS;
        for index in 0..length {
            for line in (0..STREAMS).map(|stream| &lines[stream * length + index]) {
                prefetch(line.as_ptr().wrapping_add(DISTANCE));
                sum = s.add_int(sum, s.load_line(line));
            }
        }
        s.sum(s.to_float(sum))
    }
}
