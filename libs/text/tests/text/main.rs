//! Tests the text crate through its public interface, in one binary.

mod chat;
mod forks;
mod reply;
mod stream;
mod tokenizer;
mod vocabularies;
