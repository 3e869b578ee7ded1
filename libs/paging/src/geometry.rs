//! A model's pages, by the way in which a token meets them.

use std::ops::Range;

use jitllm_container::{Experts, Group, ModelFile, Page};
use jitllm_sys::mapping::HUGE_PAGE;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    /// Every step reads it, at this position of the cycle.
    Cycle(usize),
    /// Read when a token's row lies in it.
    Lookup,
    /// Read when a router picks it. Experts of one class have one size, so they can take each other's frames.
    Expert { class: usize },
}

/// What is read and leased as one: a page, or all pages of an expert.
#[derive(Clone, Debug)]
pub struct Unit {
    pub pages: Range<usize>,
    /// From the first page.
    pub offset: u64,
    pub len: u64,
    pub layer: Option<u32>,
    pub role: Role,
}

#[derive(Debug)]
pub struct Geometry {
    pub units: Vec<Unit>,
    /// The units that every step reads, in the order in which it does.
    pub cycle: Vec<usize>,
    /// The experts of each size.
    pub classes: Vec<Vec<usize>>,
    pub weight_bytes: u64,
    /// The size of a ring frame, which holds any unit but an expert.
    pub ring_frame_bytes: u64,
    pub(crate) experts: Experts,
}

impl Geometry {
    pub fn of(file: &ModelFile) -> Self {
        Self::new(file.pages(), file.spec().tied_output, file.spec().experts)
    }

    pub fn new(pages: &[Page], tied_output: bool, experts: Option<Experts>) -> Self {
        let (mut units, mut classes): (Vec<Unit>, Vec<Vec<usize>>) = Default::default();
        let (mut cycle, mut head) = (Vec::new(), Vec::new());
        for run in pages.chunk_by(|a, b| matches!(a.group, Group::Expert { .. }) && a.group == b.group) {
            let (first, group) = (units.last().map_or(0, |unit| unit.pages.end), run[0].group);
            let (len, mut role) = (run.iter().map(|page| page.len as u64).sum(), Role::Lookup);
            match group {
                Group::Layer(_) => cycle.push(units.len()),
                Group::Embedding if tied_output => head.push(units.len()),
                Group::Head if !tied_output => head.push(units.len()),
                // A tied model's head page holds only a norm, which workers copy.
                Group::Embedding | Group::Head => {}
                Group::Expert { .. } => {
                    let class = classes.iter().position(|class| units[class[0]].len == len);
                    let class = class.unwrap_or(classes.len());
                    classes.resize_with(classes.len().max(class + 1), Vec::new);
                    classes[class].push(units.len());
                    role = Role::Expert { class };
                }
            }
            let (pages, offset) = (first..first + run.len(), run[0].offset);
            units.push(Unit { pages, offset, len, layer: group.layer(), role });
        }
        cycle.extend(head);
        cycle.iter().enumerate().for_each(|(position, unit)| units[*unit].role = Role::Cycle(position));

        let largest = units.iter().filter(|unit| !unit.is_expert()).map(|unit| unit.len).max().unwrap_or(0);
        // Direct reads into huge pages cost far less CPU, which is worth a little padding.
        let padded = largest.next_multiple_of(HUGE_PAGE as u64);
        Self {
            weight_bytes: units.iter().map(|unit| unit.len).sum(),
            ring_frame_bytes: if padded - largest < largest / 8 { padded } else { largest },
            experts: experts.unwrap_or(Experts { count: 1, used: 1 }),
            units,
            cycle,
            classes,
        }
    }

    /// The share of an expert's bytes that an average token needs.
    pub fn routed_share(&self) -> f64 {
        self.experts.used as f64 / self.experts.count as f64
    }
}

impl Unit {
    pub fn is_expert(&self) -> bool {
        matches!(self.role, Role::Expert { .. })
    }
}
