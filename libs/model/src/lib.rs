//! Describes a model once, for every backend. It knows no instruction set, device or file.
//!
//! A [`ModelSpec`] lists the layers. [`Program::new`] lowers them to [`Op`]s, which a [`Backend`]
//! runs on a [`Batch`]. Each layer's [`StateSpec`] says what it remembers between steps.

mod backend;
mod batch;
mod check;
mod kv_layout;
mod kv_shape;
mod layer;
mod lower;
pub mod names;
pub mod ops;
mod program;
mod rope;
mod rows;
mod sampling;
mod spec;
mod state;
mod tensor;
mod vision;

pub use backend::{Activations, Backend, BackendError, RoutedRows};
pub use batch::{Batch, BatchLimits, BlockTable, Chunk, ImageRows, NO_BLOCK, Part, Place};
pub use check::{InvalidSpec, MAX_CACHED_HEAD_SIZE};
pub use kv_layout::{BlockPart, GroupBlock, KvGroup, KvLayout, KvSlots};
pub use kv_shape::{BLOCK_TOKENS, KvShape, KvType, SLAB_SCALE_BYTES, STRIP};
pub use layer::*;
pub use lower::MAX_PATCHES;
pub use ops::Op;
pub use program::{BufferWidths, MergerOps, Program, Segment};
pub use rope::{LongRope, QueryGrowth, Rope, RopePairing, RopeTables};
pub use rows::{LANES, RowShape, Rows};
pub use sampling::{
    Alternative, FORBIDDEN_LOGIT, LogitEdit, LogitsProcessor, Output, SampleRequest, SampledToken,
    SamplingParams,
};
pub use spec::{
    EmbeddingSpec, HeadOutput, HeadSpec, LlamaShape, ModelSpec, PooledActivation, PooledLayer,
    Pooling, Reranker,
};
pub use state::{StateShape, StateSpec};
pub use tensor::{Group, TensorId, TensorShape, TensorSpec};
pub use vision::*;
