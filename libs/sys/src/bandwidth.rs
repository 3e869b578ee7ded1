//! Measures how fast these cores read memory, which is what limits the speed of decoding.

use std::hint::black_box;
use std::io;
use std::time::Instant;

use crate::mapping::{HUGE_PAGE, Mapping, prefetch};
use crate::pool::Pool;

const CACHE_LINE: usize = 64;
const ROUNDS: usize = 5;

/// Reads `bytes` of memory several times on all threads of `pool`, and returns the best rate in
/// bytes a second.
pub fn read_bandwidth(pool: &mut Pool, bytes: usize) -> io::Result<f64> {
    let mut memory = Mapping::anonymous(bytes)?;
    // Memory that was never written is one shared page of zeros, which would stay in the cache.
    pool.for_each(memory.chunks_mut(HUGE_PAGE), |chunk, _| chunk.fill(1));

    // Some CPUs are fastest with one stream of reads on each core, and some with several.
    let readers = [read_lines::<1, 8192>, read_lines::<4, 512>];
    let mut best: f64 = 0.0;
    for _ in 0..ROUNDS {
        for read in readers {
            let began = Instant::now();
            pool.for_each(memory.chunks(HUGE_PAGE), |chunk, _| {
                black_box(read(chunk));
            });
            best = best.max(memory.len() as f64 / began.elapsed().as_secs_f64());
        }
    }
    Ok(best)
}

/// Reads `chunk` from `STREAMS` places at once, and prefetches `DISTANCE` bytes ahead of each.
///
/// Loading one byte brings in its whole cache line, so this needs no SIMD to keep memory busy.
fn read_lines<const STREAMS: usize, const DISTANCE: usize>(chunk: &[u8]) -> u8 {
    let (lines, _) = chunk.as_chunks::<CACHE_LINE>();
    let lines_per_stream = lines.len() / STREAMS;
    let mut sum: u8 = 0;
    for index in 0..lines_per_stream {
        for stream in 0..STREAMS {
            let line = &lines[stream * lines_per_stream + index];
            prefetch(line.as_ptr().wrapping_add(DISTANCE));
            sum = sum.wrapping_add(line[0]);
        }
    }
    sum
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_line_is_read_once_with_any_number_of_streams() {
        let mut chunk = vec![0; 16 * CACHE_LINE];
        for (number, line) in (1..).zip(chunk.chunks_mut(CACHE_LINE)) {
            line.fill(number);
        }
        assert_eq!(read_lines::<1, 8192>(&chunk), (1..=16).sum());
        assert_eq!(read_lines::<4, 512>(&chunk), (1..=16).sum());
    }

    #[test]
    fn any_size_gives_a_rate() {
        let mut pool = Pool::new(2).unwrap();
        for bytes in [0, 100, 3 * HUGE_PAGE + 1] {
            assert!(read_bandwidth(&mut pool, bytes).unwrap() > 0.0);
        }
    }
}
