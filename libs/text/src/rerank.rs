//! Puts a query and a document into the one prompt that a reranker was trained on.

use crate::error::Error;
use crate::tokenizer::{EncodeOptions, Tokenizer};

const JUDGE_OPENING: &str = "<|im_start|>system\nJudge whether the Document meets the requirements \
    based on the Query and the Instruct provided. Note that the answer can only be \"yes\" or \
    \"no\".<|im_end|>\n<|im_start|>user\n";
const JUDGE_CLOSING: &str = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n";
const DEFAULT_INSTRUCTION: &str =
    "Given a web search query, retrieve relevant passages that answer the query";

/// The tokens that every document of one query lies between.
pub struct PairFrame {
    pub before: Vec<u32>,
    pub after: Vec<u32>,
    /// It is tokenized with the document, whose first word it joins.
    lead: &'static str,
}

fn encode(tokenizer: &Tokenizer, text: &str, parse_control: bool) -> Result<Vec<u32>, Error> {
    let options = EncodeOptions {
        add_bos: false,
        parse_control,
    };
    tokenizer.encode(text, options)
}

impl PairFrame {
    /// For a cross-encoder, with so many closing tokens between the two texts.
    pub fn separated(tokenizer: &Tokenizer, query: &str, separators: usize) -> Result<Self, Error> {
        let after = Vec::from_iter(tokenizer.closing_token());
        let mut before = Vec::from_iter(tokenizer.opening_token());
        before.extend(encode(tokenizer, query, false)?);
        before.extend(after.repeat(separators));
        Ok(Self {
            before,
            after,
            lead: "",
        })
    }

    /// For a language model that is asked for a yes or a no.
    pub fn judged(
        tokenizer: &Tokenizer,
        query: &str,
        instruction: Option<&str>,
    ) -> Result<Self, Error> {
        let instruction = instruction.unwrap_or(DEFAULT_INSTRUCTION);
        let question = format!("<Instruct>: {instruction}\n<Query>: {query}\n<Document>:");
        let mut before = encode(tokenizer, JUDGE_OPENING, true)?;
        before.extend(encode(tokenizer, &question, false)?);
        Ok(Self {
            before,
            after: encode(tokenizer, JUDGE_CLOSING, true)?,
            lead: " ",
        })
    }

    /// Returns the document's own tokens, without the frame's.
    pub fn encode(&self, tokenizer: &Tokenizer, document: &str) -> Result<Vec<u32>, Error> {
        encode(tokenizer, &[self.lead, document].concat(), false)
    }
}
