mod bad_files;
mod checkpoint;
mod gguf;
mod hub;
mod support;
