//! The `.jlm` model file. docs/format.md specifies it.

mod error;
mod header;
mod index;
pub mod json;
pub mod layout;
mod model_spec;
pub mod names;
mod reader;
pub mod seeded;
mod text_spec;
mod traits;
mod weight_type;
mod writer;

pub use error::{Error, Problem};
pub use header::{FORMAT_VERSION, page_checksum};
pub use index::{Group, Layout, MAX_PAGE_BYTES, PAGE_ALIGN, Page, Segment, Tensor, TensorPlan};
pub use model_spec::{Experts, LongRope, ModelSpec, Rope, RopePairing, Scales};
pub use reader::{Digest, ModelFile};
pub use text_spec::{TextSpec, TokenKind, Vocabulary};
pub use traits::{Activation, Adjustment, Pooling, Traits, Window};
pub use weight_type::{IQ4_LEVELS, WeightType};
pub use writer::write_model;
