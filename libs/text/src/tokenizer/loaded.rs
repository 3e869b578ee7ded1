//! The parts that every kind of vocabulary is loaded into.

use super::added::AddedTokens;
use super::pipeline::Pipeline;
use super::sentence_piece::SentencePiece;
use super::table::TokenTable;

/// The algorithm that encodes the text between added tokens.
pub enum Model {
    Pipeline(Box<Pipeline>),
    SentencePiece(SentencePiece),
}

pub struct LoadedVocabulary {
    pub table: TokenTable,
    pub added: AddedTokens,
    pub model: Model,
}
