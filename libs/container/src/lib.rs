//! The `.jlm` model file. docs/format.md specifies it.

mod error;
mod header;
mod index;
pub mod json;
pub mod layout;
pub mod naming;
mod reader;
pub mod seeded;
mod shapes;
mod text_spec;
mod version1;
mod weight_type;
mod writer;

pub use error::{Error, Problem};
pub use header::{FORMAT_VERSION, page_checksum};
pub use index::{Extent, Layout, MAX_PAGE_BYTES, PAGE_ALIGN, Page, Tensor, TensorPlan};
pub use jitllm_model::{Experts, Group};
pub use reader::{Digest, ModelFile};
pub use text_spec::{TextSpec, TokenKind, Vocabulary};
pub use version1::Traits;
pub use weight_type::{IQ4_LEVELS, MXFP4_LEVELS, WeightType};
pub use writer::write_model;
