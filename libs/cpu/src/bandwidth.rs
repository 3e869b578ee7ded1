//! How fast these cores read memory, which is the limit of decoding.

use std::hint::black_box;
use std::io;
use std::time::Instant;

use jitllm_sys::mapping::{HUGE_PAGE, Mapping};
use jitllm_sys::pool::Pool;

use crate::Cpu;
use crate::simd::{Kernel, Simd, prefetch};

impl Cpu {
    /// The best of a few passes over `bytes` of memory, in bytes a second.
    pub fn read_bandwidth(self, pool: &mut Pool, bytes: usize) -> io::Result<f64> {
        let mut memory = Mapping::anonymous(bytes)?;
        // Untouched pages would all be the one page of zeros.
        pool.for_each(memory.chunks_mut(HUGE_PAGE), |chunk, _| chunk.fill(1));
        let mut pass = || {
            let began = Instant::now();
            pool.for_each(memory.chunks(HUGE_PAGE), |chunk, _| _ = black_box(self.run(Read(chunk))));
            memory.len() as f64 / began.elapsed().as_secs_f64()
        };
        Ok((0..5).map(|_| pass()).fold(0.0, f64::max))
    }
}

struct Read<'a>(&'a [u8]);

impl Kernel for Read<'_> {
    type Output = f32;

    #[inline(always)]
    fn run<S: Simd>(self, s: S) -> f32 {
        let mut sum = s.splat_int(0);
        for line in self.0.as_chunks().0 {
            prefetch(line.as_ptr().wrapping_add(8192));
            sum = s.add_int(sum, s.load_line(line));
        }
        s.sum(s.to_float(sum))
    }
}
