//! Tests the text crate through its public interface, in one binary.

mod chat;
mod forks;
mod grammar;
mod history;
mod images;
mod matcher;
mod python;
mod reply;
mod schemas;
mod stream;
mod tokenizer;
mod vocabularies;
