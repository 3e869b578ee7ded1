//! The converter's tests, in one binary.

mod bad_files;
mod checkpoint;
mod gguf;
mod hub;
mod support;
mod text;
