//! The tensor table and the page table: how tensors are cut into pages.

use std::collections::HashMap;

use jitllm_model::{Group, ModelSpec, Program, TensorShape, TensorSpec};
use serde::{Deserialize, Serialize};

use crate::WeightType;
use crate::layout::{PANEL_ROWS, panel_bytes};

pub const MAX_PAGE_BYTES: usize = 8 << 20;
/// Pages start and end on this boundary, as direct reads require.
pub const PAGE_ALIGN: usize = 4096;
const EXTENT_ALIGN: usize = 64;
/// A tensor is cut only between whole pairs of panels.
const CUT_ROWS: usize = 2 * PANEL_ROWS;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Layout {
    /// One row of little-endian f32.
    Vector,
    /// Rows interleaved sixteen at a time; see [`crate::layout`].
    Panel16,
}

/// A tensor to be written.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TensorPlan {
    pub name: String,
    #[serde(rename = "type")]
    pub ty: WeightType,
    pub layout: Layout,
    pub rows: usize,
    pub cols: usize,
    pub group: Group,
}

impl TensorPlan {
    /// Every tensor of a checked spec, in the order in which a token meets them, typed as F32.
    pub fn all(spec: &ModelSpec) -> impl Iterator<Item = Self> + use<> {
        let mut tensors = Program::new(spec, spec.context).tensors;
        tensors.extend(
            Program::of_tower(spec)
                .into_iter()
                .flat_map(|tower| tower.tensors),
        );
        tensors
            .into_iter()
            .map(|TensorSpec { name, shape, group }| {
                let (layout, rows, cols) = match shape {
                    TensorShape::Vector(len) => (Layout::Vector, 1, len),
                    TensorShape::Matrix { rows, cols } => (Layout::Panel16, rows, cols),
                };
                Self {
                    name,
                    ty: WeightType::F32,
                    layout,
                    rows,
                    cols,
                    group,
                }
            })
    }

    /// Bytes that `rows` consecutive rows take in a page.
    pub fn stored_bytes(&self, rows: usize) -> usize {
        match self.layout {
            Layout::Vector => rows * self.cols * 4,
            Layout::Panel16 => rows.div_ceil(PANEL_ROWS) * panel_bytes(self.ty, self.cols),
        }
    }

    fn check(&self) -> Result<(), String> {
        let Self {
            name,
            ty,
            rows,
            cols,
            ..
        } = self;
        if !(1..=1 << 24).contains(rows) || !(1..=1 << 24).contains(cols) {
            Err(format!(
                "tensor {name} has the impossible shape {rows} x {cols}"
            ))
        } else if cols % ty.block_len() != 0 {
            Err(format!(
                "tensor {name} is {cols} wide, which {ty} blocks of {} do not divide",
                ty.block_len()
            ))
        } else if self.layout == Layout::Vector && (*ty != WeightType::F32 || *rows != 1) {
            Err(format!("tensor {name} must be a single row of f32"))
        } else if self.stored_bytes(CUT_ROWS.min(*rows)) > MAX_PAGE_BYTES {
            Err(format!("tensor {name} is too wide for a page"))
        } else {
            Ok(())
        }
    }
}

/// Consecutive rows of a tensor within one page.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Extent {
    pub page: usize,
    pub offset: usize,
    pub rows: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Tensor {
    #[serde(flatten)]
    pub plan: TensorPlan,
    #[serde(rename = "segments")]
    pub extents: Vec<Extent>,
}

impl Tensor {
    /// Each extent, with the first of the tensor's rows that it holds.
    pub fn extents_with_rows(&self) -> impl Iterator<Item = (Extent, usize)> {
        self.extents.iter().scan(0, |next_row, extent| {
            let first_row = *next_row;
            *next_row += extent.rows;
            Some((*extent, first_row))
        })
    }

    pub fn bytes(&self) -> u64 {
        self.plan.stored_bytes(self.plan.rows) as u64
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Page {
    pub group: Group,
    pub len: usize,
    /// From the first page. Pages follow each other, so this is derived and not stored.
    #[serde(skip)]
    pub offset: u64,
    #[serde(skip)]
    pub checksum: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Index<Model = ModelSpec> {
    pub model: Model,
    pub pages: Vec<Page>,
    pub tensors: Vec<Tensor>,
}

impl Index {
    /// Fills pages with the tensors in the order given.
    pub fn paginate(model: &ModelSpec, plans: &[TensorPlan]) -> Result<Self, String> {
        let mut pages: Vec<Page> = Vec::new();
        let mut tensors = Vec::new();
        for plan in plans {
            plan.check()?;
            let mut extents = Vec::new();
            let mut rows_left = plan.rows;
            while rows_left > 0 {
                let open = pages.last().filter(|page| page.group == plan.group);
                let room = open.map_or(0, |page| MAX_PAGE_BYTES - page.len);
                let rows = if plan.stored_bytes(rows_left) <= room {
                    rows_left
                } else {
                    room / plan.stored_bytes(CUT_ROWS) * CUT_ROWS
                };
                if rows == 0 {
                    pages.push(Page {
                        group: plan.group,
                        len: 0,
                        offset: 0,
                        checksum: 0,
                    });
                    continue;
                }
                let page = pages.len() - 1;
                extents.push(Extent {
                    page,
                    offset: pages[page].len,
                    rows,
                });
                pages[page].len += plan.stored_bytes(rows).next_multiple_of(EXTENT_ALIGN);
                rows_left -= rows;
            }
            tensors.push(Tensor {
                plan: plan.clone(),
                extents,
            });
        }
        for page in &mut pages {
            page.len = page.len.next_multiple_of(PAGE_ALIGN);
        }
        let index = Self {
            model: model.clone(),
            pages,
            tensors,
        };
        index.check()?;
        Ok(index)
    }

    /// Establishes what readers rely on: every extent lies within its page, and the model's
    /// tensors are all present with the shapes that its spec implies.
    pub fn check(&self) -> Result<(), String> {
        self.model.check().map_err(|why| why.to_string())?;
        if self
            .pages
            .iter()
            .any(|page| page.len == 0 || page.len > MAX_PAGE_BYTES || page.len % PAGE_ALIGN != 0)
        {
            return Err("a page has an impossible length".into());
        }
        let mut by_name = HashMap::new();
        for tensor in &self.tensors {
            tensor.plan.check()?;
            if !self.extents_fit(tensor) {
                return Err(format!(
                    "tensor {} does not lie within its pages",
                    tensor.plan.name
                ));
            }
            if by_name
                .insert(tensor.plan.name.as_str(), &tensor.plan)
                .is_some()
            {
                return Err(format!("tensor {} appears twice", tensor.plan.name));
            }
        }
        for wanted in TensorPlan::all(&self.model) {
            let found = by_name
                .remove(wanted.name.as_str())
                .ok_or(format!("tensor {} is missing", wanted.name))?;
            if *found
                != (TensorPlan {
                    ty: found.ty,
                    ..wanted.clone()
                })
            {
                return Err(format!(
                    "tensor {} is {} x {} where the model needs {} x {}",
                    wanted.name, found.rows, found.cols, wanted.rows, wanted.cols
                ));
            }
        }
        by_name.keys().min().map_or(Ok(()), |name| {
            Err(format!("tensor {name} has no place in the model"))
        })
    }

    fn extents_fit(&self, Tensor { plan, extents }: &Tensor) -> bool {
        let mut rows_left = plan.rows;
        let each_fits = extents.iter().all(|extent| {
            let whole = extent.rows == rows_left
                || (extent.rows < rows_left && extent.rows % CUT_ROWS == 0);
            rows_left = rows_left.saturating_sub(extent.rows);
            whole
                && extent.rows > 0
                && extent.offset % EXTENT_ALIGN == 0
                && self.pages.get(extent.page).is_some_and(|page| {
                    page.group == plan.group
                        && extent.offset.saturating_add(plan.stored_bytes(extent.rows)) <= page.len
                })
        });
        each_fits && rows_left == 0
    }
}
