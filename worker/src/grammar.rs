//! Grammars, compiled by llguidance for a model's vocabulary.

use std::collections::VecDeque;
use std::sync::Arc;

use jitllm_sys::panics::contain;
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, SimpleVob, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};

/// Compiled grammars that are kept, since a client sends the same schema again and again.
const KEPT: usize = 4;
/// Rules that the parser follows at once. Each optional property takes four, and an object may have 500.
const MOST_ITEMS: usize = 4096;

/// How far one sequence has come in a grammar.
pub struct Grammar(Matcher);

/// The first line is the cause, and the rest llguidance's state.
fn cause(error: impl std::fmt::Display) -> String {
    let text = format!("{error:#}");
    if text.contains("NoExtensionBias") {
        return "no value can satisfy it".into();
    }
    text.lines()
        .next()
        .unwrap_or_default()
        .chars()
        .take(400)
        .collect()
}

impl Grammar {
    /// Takes in the token that was last chosen, and returns those that may follow it.
    pub fn advance(&mut self, last: Option<u32>) -> Result<SimpleVob, String> {
        let work = || {
            self.0
                .consume_tokens(last.as_slice())
                .and_then(|()| self.0.compute_mask_or_eos())
        };
        contain(work)?.map_err(cause)
    }
}

pub struct Compiler {
    factory: Result<ParserFactory, String>,
    recent: VecDeque<(String, Matcher)>,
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
    limits.max_items_in_row = MOST_ITEMS;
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
        let known = self
            .recent
            .iter()
            .position(|(source, _)| source == lark)
            .and_then(|at| self.recent.remove(at));
        let (source, matcher) = match known {
            Some(known) => known,
            None => {
                let factory = self.factory.as_ref().map_err(String::clone)?;
                let parser =
                    contain(|| factory.create_parser(TopLevelGrammar::from_lark(lark.into())))?
                        .map_err(cause)?;
                let mut grammar = Grammar(Matcher::new(Ok(parser)));
                grammar.advance(None)?;
                (lark.to_owned(), grammar.0)
            }
        };
        let grammar = Grammar(matcher.deep_clone());
        self.recent.truncate(KEPT - 1);
        self.recent.push_front((source, matcher));
        Ok(grammar)
    }
}
