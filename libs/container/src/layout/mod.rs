//! The `panel16` layout: sixteen rows interleaved, so that each SIMD lane is an output row.
//!
//! A panel is a sequence of *groups* along the row. A quantised group is a head of scales, then
//! one *run* for each 32 weights. Runs are made of 64-byte *lines* holding 4 bytes of each row.

mod codes;
mod plane;

pub use codes::Codes;
use plane::Transfer;

use crate::WeightType::{self, *};

pub const PANEL_ROWS: usize = 16;
pub const LINE_BYTES: usize = 64;
/// Weights in one run.
pub const RUN_LEN: usize = 32;

/// The layout of a quantised type's group.
#[derive(Clone, Copy)]
pub struct GroupShape {
    pub runs: usize,
    pub head_bytes: usize,
    pub run_bytes: usize,
}

impl GroupShape {
    pub const fn of(ty: WeightType) -> Self {
        let (runs, head_bytes) = match ty {
            // Two blocks share a group so that their scales fill a line, and every line stays
            // aligned.
            Q8_0 | Q4_0 | Q5_0 | IQ4_NL => (2, LINE_BYTES),
            Q4_1 | Q5_1 => (2, 2 * LINE_BYTES),
            // Four blocks would fill a line, but would pad gpt-oss's rows of 90 blocks.
            MXFP4 => (2, LINE_BYTES / 2),
            IQ4_XS => (8, 2 * LINE_BYTES),
            Q3_K | Q4_K | Q5_K => (8, 4 * LINE_BYTES),
            Q2_K | Q6_K => (8, 5 * LINE_BYTES),
            F32 | F16 | BF16 => panic!("floats have no groups"),
        };
        Self {
            runs,
            head_bytes,
            run_bytes: ty.bits() * LINE_BYTES,
        }
    }

    pub const fn bytes(self) -> usize {
        self.head_bytes + self.runs * self.run_bytes
    }
}

/// Bytes of one panel. Missing rows and a missing last block are stored as zeros.
#[inline]
pub const fn panel_bytes(ty: WeightType, cols: usize) -> usize {
    if ty.is_quantised() {
        let shape = GroupShape::of(ty);
        cols.div_ceil(shape.runs * RUN_LEN) * shape.bytes()
    } else {
        cols * PANEL_ROWS * ty.block_bytes()
    }
}

/// Packs consecutive GGUF rows into the zeroed panels `out`.
pub fn pack(ty: WeightType, cols: usize, rows: &[u8], out: &mut [u8]) {
    let row_bytes = ty.row_bytes(cols);
    for (rows, panel) in rows
        .chunks(PANEL_ROWS * row_bytes)
        .zip(out.chunks_exact_mut(panel_bytes(ty, cols)))
    {
        for (lane, row) in rows.chunks_exact(row_bytes).enumerate() {
            match ty {
                F32 => scatter::<4>(row, lane, panel),
                F16 | BF16 => scatter::<2>(row, lane, panel),
                _ => pack_quantised(ty, row, lane, panel),
            }
        }
    }
}

/// Recovers row `lane` of a panel exactly as GGUF stores it.
pub fn unpack_row(ty: WeightType, panel: &[u8], lane: usize, row: &mut [u8]) {
    match ty {
        F32 => gather::<4>(panel, lane, row),
        F16 | BF16 => gather::<2>(panel, lane, row),
        _ => unpack_quantised(ty, panel, lane, row),
    }
}

/// Where a GGUF block's scales and first run lie in a panel.
fn locate(ty: WeightType, block: usize) -> (usize, usize) {
    let shape = GroupShape::of(ty);
    let per_group = shape.runs * RUN_LEN / ty.block_len();
    let group = block / per_group * shape.bytes();
    let within = block % per_group;
    // MXFP4 keeps a row's two exponents side by side, so that one load widens both.
    let head_step = if ty == MXFP4 {
        1
    } else {
        shape.head_bytes / per_group
    };
    (
        group + within * head_step,
        group + shape.head_bytes + within * shape.run_bytes,
    )
}

fn pack_quantised(ty: WeightType, row: &[u8], lane: usize, panel: &mut [u8]) {
    let run_bytes = GroupShape::of(ty).run_bytes;
    let mut codes = Codes::default();
    for (index, block) in row.chunks_exact(ty.block_bytes()).enumerate() {
        codes.read_gguf(ty, block);
        let (head, runs) = locate(ty, index);
        if ty == MXFP4 {
            panel[head + 2 * lane] = codes.sub[0];
        } else {
            scatter::<2>(&codes.d, lane, &mut panel[head..]);
        }
        let second = head + 2 * PANEL_ROWS;
        let scales = head + LINE_BYTES;
        if ty.has_minimum() {
            scatter::<2>(&codes.dmin, lane, &mut panel[second..]);
        }
        match ty {
            Q3_K | Q4_K | Q5_K => scatter::<4>(
                pack_six_bit(&codes.sub).as_flattened(),
                lane,
                &mut panel[scales..],
            ),
            Q2_K => scatter::<4>(&codes.sub, lane, &mut panel[scales..]),
            Q6_K => scatter::<1>(&codes.sub, lane, &mut panel[scales..]),
            IQ4_XS => {
                scatter::<2>(&codes.sub[..2], lane, &mut panel[second..]);
                scatter::<4>(&codes.sub[2..6], lane, &mut panel[scales..]);
            }
            _ => {}
        }
        for (run, q) in codes.q[..ty.block_len()].as_chunks().0.iter().enumerate() {
            scatter::<4>(
                &pack_run(ty, q)[..run_bytes / PANEL_ROWS],
                lane,
                &mut panel[runs + run * run_bytes..],
            );
        }
    }
}

fn unpack_quantised(ty: WeightType, panel: &[u8], lane: usize, row: &mut [u8]) {
    let run_bytes = GroupShape::of(ty).run_bytes;
    let mut codes = Codes::default();
    for (index, block) in row.chunks_exact_mut(ty.block_bytes()).enumerate() {
        let (head, runs) = locate(ty, index);
        if ty == MXFP4 {
            codes.sub[0] = panel[head + 2 * lane];
        } else {
            gather::<2>(&panel[head..], lane, &mut codes.d);
        }
        let second = &panel[head + 2 * PANEL_ROWS..];
        let scales = &panel[head + LINE_BYTES..];
        if ty.has_minimum() {
            gather::<2>(second, lane, &mut codes.dmin);
        }
        match ty {
            Q3_K | Q4_K | Q5_K => {
                let mut words = [[0; 4]; 3];
                gather::<4>(scales, lane, words.as_flattened_mut());
                codes.sub = unpack_six_bit(words);
            }
            Q2_K => gather::<4>(scales, lane, &mut codes.sub),
            Q6_K => gather::<1>(scales, lane, &mut codes.sub),
            IQ4_XS => {
                gather::<2>(second, lane, &mut codes.sub[..2]);
                gather::<4>(scales, lane, &mut codes.sub[2..6]);
            }
            _ => {}
        }
        for (run, q) in codes.q[..ty.block_len()]
            .as_chunks_mut()
            .0
            .iter_mut()
            .enumerate()
        {
            let mut bytes = [0; RUN_LEN];
            gather::<4>(
                &panel[runs + run * run_bytes..],
                lane,
                &mut bytes[..run_bytes / PANEL_ROWS],
            );
            *q = unpack_run(ty, &bytes);
        }
        codes.write_gguf(ty, block);
    }
}

/// Stripes are whole multiples of four, so that one shift of a line serves four neighbouring
/// weights of each row.
#[inline(always)]
fn move_run(ty: WeightType, mut run: Transfer) {
    match ty.bits() {
        2 => run.plane(0, 4, 2, 0),
        3 => run.plane(0, 4, 2, 0).plane(8, 4, 1, 2),
        4 => run.plane(0, 16, 4, 0),
        5 => run.plane(0, 16, 4, 0).plane(16, 4, 1, 4),
        _ => run.plane(0, 16, 4, 0).plane(16, 4, 2, 4),
    };
}

fn pack_run(ty: WeightType, q: &[u8; RUN_LEN]) -> [u8; RUN_LEN] {
    if ty == Q8_0 {
        // Byte multiplies want one side unsigned, as every other type's codes already are.
        return q.map(|code| code ^ 0x80);
    }
    let mut bytes = [0; RUN_LEN];
    move_run(ty, Transfer::Write(q, &mut bytes));
    bytes
}

fn unpack_run(ty: WeightType, bytes: &[u8; RUN_LEN]) -> [u8; RUN_LEN] {
    if ty == Q8_0 {
        return bytes.map(|code| code ^ 0x80);
    }
    let mut q = [0; RUN_LEN];
    move_run(ty, Transfer::Read(bytes, &mut q));
    q
}

/// Sixteen 6-bit values in three words: five in each, and the last in their top two bits.
fn pack_six_bit(values: &[u8; 16]) -> [[u8; 4]; 3] {
    std::array::from_fn(|word| {
        let spare = u32::from(values[15] >> (2 * word) & 3) << 30;
        (0..5)
            .fold(spare, |bits, i| {
                bits | u32::from(values[5 * word + i]) << (6 * i)
            })
            .to_le_bytes()
    })
}

fn unpack_six_bit(words: [[u8; 4]; 3]) -> [u8; 16] {
    let words = words.map(u32::from_le_bytes);
    std::array::from_fn(|i| match words.get(i / 5) {
        Some(word) => (word >> (i % 5 * 6) & 63) as u8,
        None => (words[0] >> 30 | words[1] >> 30 << 2 | words[2] >> 30 << 4) as u8,
    })
}

/// Writes `bytes` in pieces of `N`, each into `lane` of the next sixteen pieces of `out`.
fn scatter<const N: usize>(bytes: &[u8], lane: usize, out: &mut [u8]) {
    let slots = out.as_chunks_mut::<N>().0[lane..]
        .iter_mut()
        .step_by(PANEL_ROWS);
    bytes
        .as_chunks()
        .0
        .iter()
        .zip(slots)
        .for_each(|(piece, slot)| *slot = *piece);
}

fn gather<const N: usize>(interleaved: &[u8], lane: usize, bytes: &mut [u8]) {
    let slots = interleaved.as_chunks::<N>().0[lane..]
        .iter()
        .step_by(PANEL_ROWS);
    bytes
        .as_chunks_mut()
        .0
        .iter_mut()
        .zip(slots)
        .for_each(|(piece, slot)| *piece = *slot);
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Users' files hold this layout, so a faster one must be a new [`crate::Layout`], never a
    /// change to it.
    #[test]
    fn the_layout_is_as_released() {
        let mut panels = Vec::new();
        for ty in WeightType::ALL {
            let rows = 19;
            let cols = 3 * ty.block_len();
            let start = panels.len();
            let source: Vec<_> = (0..rows * ty.row_bytes(cols))
                .map(|i| (i * i % 251 + i / 7) as u8)
                .collect();
            panels.resize(start + 2 * panel_bytes(ty, cols), 0);
            pack(ty, cols, &source, &mut panels[start..]);
            if ty == Q6_K {
                assert_eq!(crate::page_checksum(&panels), 0xcba9157ec113d3aa);
            }
            if ty == IQ4_XS {
                assert_eq!(crate::page_checksum(&panels), 0x885aee5ab8a4565f);
            }
        }
        assert_eq!(crate::page_checksum(&panels), 0xb7b424b85a763322);
    }

    #[test]
    fn mxfp4_takes_no_more_room_than_in_gguf() {
        assert_eq!(panel_bytes(MXFP4, 2880), PANEL_ROWS * MXFP4.row_bytes(2880));
    }

    #[test]
    fn every_type_unpacks_to_the_bytes_that_were_packed() {
        let mut rng = fastrand::Rng::with_seed(1);
        for ty in WeightType::ALL {
            for (rows, blocks) in [(1, 1), (16, 2), (37, 3)] {
                let cols = blocks * ty.block_len();
                let mut source = vec![0; rows * ty.row_bytes(cols)];
                rng.fill(&mut source);
                let mut panels = vec![0; rows.div_ceil(PANEL_ROWS) * panel_bytes(ty, cols)];
                pack(ty, cols, &source, &mut panels);
                for (index, expected) in source.chunks(ty.row_bytes(cols)).enumerate() {
                    let mut row = vec![0; expected.len()];
                    let panel = &panels[index / PANEL_ROWS * panel_bytes(ty, cols)..];
                    unpack_row(ty, panel, index % PANEL_ROWS, &mut row);
                    assert_eq!(row, expected, "{ty}, row {index} of {rows} x {cols}");
                }
            }
        }
    }
}
