mod chat;
mod stream;
mod tokenizer;
mod vocabularies;
