//! Tiny seeded models and a mock hub, for tests. Everything here panics when it fails.
//!
//! The writers share no code with the converter, so that one can check the other.

mod checkpoint;
mod families;
mod gguf;
mod mock_hub;
mod reciting;
mod tiny_model;
mod vocabulary;

pub use families::{copy_family, families_folder};
pub use gguf::{Gguf, GgufValue};
pub use jitllm_container::{TokenKind, WeightType};
pub use mock_hub::{Fault, MockHub};
pub use tiny_model::{Tensor, TinyModel};
