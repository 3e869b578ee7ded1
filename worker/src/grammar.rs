//! Grammars, compiled by llguidance for a model's vocabulary.

use std::collections::VecDeque;
use std::sync::Arc;

use jitllm_sys::panics::contain;
use llguidance::api::{StopReason, TopLevelGrammar};
use llguidance::toktrie::{ApproximateTokEnv, SimpleVob, TokEnv, TokRxInfo, TokTrie};
use llguidance::{ParserFactory, TokenParser};

/// Compiled grammars that are kept, since a client sends the same schema again and again.
const KEPT: usize = 4;
/// Rules that the parser follows at once. Each optional property takes four, and an object may have
/// 500.
const MAX_ITEMS: usize = 4096;

/// How far one sequence has come in a grammar. An error says why it cannot be enforced.
pub struct Grammar {
    parser: TokenParser,
    /// As it was before the first token.
    original: Arc<TokenParser>,
    /// The end tokens that came after the parser had finished, and that it has not seen.
    trailing_ends: usize,
}

/// The first line is the cause, and the rest is llguidance's state.
fn cause(error: impl std::fmt::Display) -> String {
    let text = format!("{error:#}");
    text.lines()
        .next()
        .unwrap_or_default()
        .chars()
        .take(400)
        .collect()
}

impl Grammar {
    fn new(original: Arc<TokenParser>) -> Self {
        Self {
            parser: original.deep_clone(),
            original,
            trailing_ends: 0,
        }
    }

    pub fn at_start(&self) -> Self {
        Self::new(self.original.clone())
    }

    /// If all allowed tokens are starts of one text, the longest. Models mostly choose that one.
    pub fn forced_token(&self, allowed: &SimpleVob) -> Option<u32> {
        let trie = self.parser.token_env.tok_trie();
        if allowed.num_set() > trie.max_token_len() {
            return None;
        }
        let longest = allowed
            .iter()
            .max_by_key(|token| trie.token(*token).len())?;
        let is_start = |token| trie.token(longest).starts_with(trie.token(token));
        (allowed.iter().all(is_start) && !trie.is_special_token(longest)).then_some(longest)
    }

    pub fn consume(&mut self, token: u32) -> Result<(), String> {
        if self.parser.stop_reason() != StopReason::NotStopped && self.allowed()?.is_allowed(token)
        {
            self.trailing_ends += 1;
            return Ok(());
        }
        contain(|| {
            self.parser
                .consume_token(token)
                .and_then(|_| self.parser.check_stop())
        })?
        .map_err(cause)?;
        Ok(())
    }

    /// Takes back the last `count` tokens.
    pub fn rewind(&mut self, count: usize) -> Result<(), String> {
        let unseen = count.min(self.trailing_ends);
        self.trailing_ends -= unseen;
        contain(|| self.parser.rollback(count - unseen))?.map_err(cause)?;
        // A rollback leaves the last mask cached, under a key that other tokens may have too.
        self.parser.invalidate_bias_cache();
        Ok(())
    }

    /// The tokens that may come next.
    pub fn allowed(&mut self) -> Result<SimpleVob, String> {
        next_tokens(&mut self.parser)
    }
}

fn next_tokens(parser: &mut TokenParser) -> Result<SimpleVob, String> {
    if parser.stop_reason() != StopReason::NotStopped {
        return Ok(parser.token_env.tok_trie().eos_token_set());
    }
    contain(|| parser.compute_mask())?.map_err(|error| match parser.stop_reason() {
        StopReason::NoExtensionBias => "no value can satisfy it".into(),
        _ => cause(error),
    })
}

pub struct Compiler {
    factory: Result<ParserFactory, String>,
    /// By their source, the most recently used first.
    recent: VecDeque<(String, Arc<TokenParser>)>,
}

fn factory(mut tokens: Vec<Vec<u8>>, end_tokens: &[u32]) -> Result<ParserFactory, String> {
    let first_end = *end_tokens.first().ok_or("the model has no end token")?;
    for (id, bytes) in (0..).zip(&mut tokens) {
        if bytes.is_empty() || end_tokens.contains(&id) {
            *bytes = [
                &[TokTrie::SPECIAL_TOKEN_MARKER],
                format!("<{id}>").as_bytes(),
            ]
            .concat();
        } else if bytes[0] == TokTrie::SPECIAL_TOKEN_MARKER {
            bytes.clear();
        }
    }
    let trie = TokTrie::from(&TokRxInfo::new(tokens.len() as u32, first_end), &tokens)
        .with_eos_tokens(end_tokens);
    // Such an environment forces no tokens, so the model always picks its own spelling.
    let environment: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
    let mut factory = ParserFactory::new_simple(&environment).map_err(cause)?;
    let limits = factory.quiet().limits_mut();
    limits.verbose_errors = false;
    limits.max_items_in_row = MAX_ITEMS;
    Ok(factory)
}

impl Compiler {
    pub fn new(tokens: Vec<Vec<u8>>, end_tokens: &[u32]) -> Self {
        Self {
            factory: contain(|| factory(tokens, end_tokens)).flatten(),
            recent: VecDeque::new(),
        }
    }

    /// This can take as long as many steps, so it is not for the engine's thread.
    pub fn compile(&mut self, lark: &str) -> Result<Grammar, String> {
        let known = self.recent.iter().position(|(source, _)| source == lark);
        let (source, original) = match known.and_then(|index| self.recent.remove(index)) {
            Some(known) => known,
            None => (lark.to_owned(), self.compile_anew(lark)?),
        };
        let grammar = Grammar::new(original.clone());
        self.recent.truncate(KEPT - 1);
        self.recent.push_front((source, original));
        Ok(grammar)
    }

    fn compile_anew(&self, lark: &str) -> Result<Arc<TokenParser>, String> {
        let factory = self.factory.as_ref().map_err(String::clone)?;
        let mut parser =
            contain(|| factory.create_parser(TopLevelGrammar::from_lark(lark.into())))?
                .map_err(cause)?;
        contain(|| {
            parser.start_without_prompt();
            parser.check_stop()
        })?
        .map_err(cause)?;

        // This refuses a grammar that nothing satisfies before any step is spent on it.
        next_tokens(&mut parser)?;
        Ok(Arc::new(parser))
    }
}
