//! Makes minijinja's values behave as Python's do, where chat templates can tell the difference.

mod methods;
mod operators;
mod percent;
mod print;

use minijinja::value::{Kwargs, StringInput, ValueKind};
use minijinja::{Environment, Error, ErrorKind, State, Value, filters};

pub use self::operators::rewrite_operators;
pub use self::print::float;
use self::print::printable;

pub fn follow(environment: &mut Environment) {
    environment.set_unknown_method_callback(methods::call);
    environment.add_filter(operators::PERCENT_FILTER, percent::filter);
    environment.set_formatter(|output, state, value| {
        minijinja::escape_formatter(output, state, &printable(value))
    });
    environment.add_filter("string", |state: &State, value: &Value| {
        filters::string(state, &printable(value))
    });
    environment.add_filter("join", join);
    follow_types(environment);
}

fn join(
    state: &mut State,
    items: &Value,
    separator: Option<StringInput>,
    attribute: Option<&str>,
    options: Kwargs,
) -> Result<Value, Error> {
    filters::join(state, &printable(items), separator, attribute, options)
}

/// Overrides the tests of types in which minijinja differs from Jinja in ways that templates rely
/// on.
fn follow_types(environment: &mut Environment) {
    use ValueKind::{Bool, Iterable, Map, Number, Seq, String, Undefined};
    let is_collection =
        |value: &Value| matches!(value.kind(), Undefined | String | Seq | Map | Iterable);
    environment.add_test("iterable", is_collection);
    environment.add_test("sequence", is_collection);
    environment.add_test("number", |value: &Value| {
        matches!(value.kind(), Number | Bool)
    });
    environment.add_filter("length", |value: &Value| {
        if value.is_undefined() {
            Ok(0)
        } else {
            filters::length(value)
        }
    });
}

fn invalid(message: &'static str) -> Error {
    Error::new(ErrorKind::InvalidOperation, message)
}
