//! The converter's tests, in one binary.

mod bad_files;
mod checkpoint;
mod families;
mod gguf;
mod hub;
mod published;
mod rerankers;
mod support;
mod text;
mod vision;
