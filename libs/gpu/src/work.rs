//! How a product is shared out among workgroups.

use jitllm_container::layout::PANEL_ROWS;
use jitllm_planner::gpu::LEAST_SPLIT_RUNS;

use crate::adapter::Features;
use crate::device::Device;
use crate::kernel::{Variables, variables};
use crate::variants::KernelKind;

/// Up to here, reading the weights again from the cache costs less than a tile that is mostly
/// empty.
const MAX_UNTILED: usize = 24;
const NARROW_TOKENS: usize = 32;
/// A matrix-vector kernel has threads for so many runs.
const MATVEC_RUNS: usize = 32;
/// With fewer runs, it ends too soon to pay for the dispatch that adds its parts.
const LEAST_SPLIT_MATVEC: usize = 128;

/// A product has a kernel for each, by the tokens that a workgroup takes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Width {
    One,
    Four,
    Eight,
    NarrowTile,
    WideTile,
}

impl Width {
    pub const ALL: [Self; 5] = [
        Self::One,
        Self::Four,
        Self::Eight,
        Self::NarrowTile,
        Self::WideTile,
    ];

    pub fn kind(self) -> KernelKind {
        match self {
            Self::One | Self::Four | Self::Eight => KernelKind::Matvec,
            Self::NarrowTile | Self::WideTile => KernelKind::Matmul,
        }
    }
}

/// The threads that share a panel's runs. Matrices with long rows have few, so each takes more.
pub fn matvec_threads(width: Width, cols: usize) -> usize {
    match (width, cols) {
        (Width::One, 8192..) => 512,
        (Width::One | Width::Four, 4096..) | (_, 8192..) => 256,
        _ => 128,
    }
}

/// How a workgroup with cooperative matrices shares out its tile among its subgroups.
pub struct CoopTile {
    pub panels: usize,
    row_teams: usize,
    token_teams: usize,
}

impl CoopTile {
    pub fn of(features: Features, width: Width) -> Self {
        let side = features.coop_side.unwrap_or(PANEL_ROWS);
        let (fragments, row_teams, token_teams) = match (width, features.most_subgroup) {
            (Width::WideTile, ..=32) => (8, 4, 2),
            (Width::WideTile, _) => (8, 2, 2),
            _ => (4, 4, 1),
        };
        Self {
            panels: fragments * side / PANEL_ROWS,
            row_teams,
            token_teams,
        }
    }

    pub fn variables(&self) -> Variables {
        variables![row_teams = self.row_teams, token_teams = self.token_teams]
    }
}

/// The same for all products of a device, since an expert's two products share their jobs.
#[derive(Clone, Copy)]
pub struct Tiling {
    wide_tokens: usize,
    pub filling_workgroups: usize,
    /// For every product to use, whatever its size. It is for warming up and for checks.
    pub forced_width: Option<Width>,
}

/// The rows that a product is for.
#[derive(Clone, Copy)]
pub struct Work {
    pub rows: usize,
    pub width: Width,
    /// Workgroups along the rows, and the most rows that each takes.
    pub jobs: usize,
    pub job_rows: usize,
    filling_workgroups: usize,
}

impl Tiling {
    pub fn of(device: &Device) -> Self {
        Self {
            wide_tokens: device
                .coop_side(KernelKind::Matmul)
                .map_or(64, |side| 8 * side),
            filling_workgroups: device.filling_workgroups,
            forced_width: None,
        }
    }

    pub fn tokens(self, width: Width) -> usize {
        match width {
            Width::One => 1,
            Width::Four => 4,
            Width::Eight => 8,
            Width::NarrowTile => NARROW_TOKENS,
            Width::WideTile => self.wide_tokens,
        }
    }

    /// `rows` are spread over `experts`, which is one for an ordinary matrix.
    pub fn work(self, rows: usize, experts: usize) -> Work {
        let fitting = match (rows + experts / 2) / experts {
            ..=1 => Width::One,
            2..=4 => Width::Four,
            5..=MAX_UNTILED => Width::Eight,
            each if each <= self.wide_tokens / 2 => Width::NarrowTile,
            _ => Width::WideTile,
        };
        let width = self.forced_width.unwrap_or(fitting);
        let job_rows = self.tokens(width);
        Work {
            rows,
            width,
            jobs: rows.min(rows.div_ceil(job_rows) + experts - 1),
            job_rows,
            filling_workgroups: self.filling_workgroups,
        }
    }
}

impl Work {
    /// How many workgroups share out the `runs` of each of `tiles`, so that they fill the device.
    pub fn splits(&self, tiles: usize, runs: usize) -> usize {
        let wanted = self.filling_workgroups.div_ceil(tiles * self.jobs);
        match self.width.kind() {
            KernelKind::Matvec if runs < LEAST_SPLIT_MATVEC => 1,
            KernelKind::Matvec => wanted.min(runs / MATVEC_RUNS),
            _ => wanted.min(runs / LEAST_SPLIT_RUNS).max(1),
        }
    }
}
