mod chat;
mod reply;
mod stream;
mod tokenizer;
mod vocabularies;
