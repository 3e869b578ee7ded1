//! Follows a grammar byte by byte, with the library that the worker uses.

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::ApproximateTokEnv;
use llguidance::{Matcher, ParserFactory};

/// A byte's token is its value, and the end token comes after those.
pub fn compile(lark: &str) -> Matcher {
    let mut factory = ParserFactory::new_simple(&ApproximateTokEnv::single_byte_env()).unwrap();
    // The worker allows as many.
    factory.limits_mut().max_items_in_row = 4096;
    let parser = factory
        .quiet()
        .create_parser(TopLevelGrammar::from_lark(lark.into()));
    Matcher::new(Ok(parser.unwrap_or_else(|error| panic!("{error}\n{lark}"))))
}

/// Whether `reply` is a whole reply of the grammar.
pub fn accepts(grammar: &Matcher, reply: &str) -> bool {
    let mut matcher = grammar.deep_clone();
    reply
        .bytes()
        .all(|byte| matcher.consume_token(byte.into()).is_ok())
        && matcher.is_accepting().unwrap()
}
