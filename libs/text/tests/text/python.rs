//! Tests that templates compute as in Python. Each expected text is what Jinja 3.1 prints.

use jitllm_text::Error;
use serde_json::json;

use crate::chat::{chat, evaluate, render};

fn assert_prints(cases: &[(&str, &str)]) {
    let x = json!({
        "f": 1e-7,
        "l": [1e-7, 1e16, 2.5, "a"],
        "s": "é,b,,c",
        "d": {"k": 1e-5},
        "p": "%s-%s",
    });
    for (expression, expected) in cases {
        let printed = evaluate(&format!("{{{{ {expression} }}}}"), x.clone());
        assert_eq!(printed, *expected, "{expression}");
    }
}

#[test]
fn string_and_list_methods_are_pythons() {
    assert_prints(&[
        ("x.s.rsplit(',', 1)", "['é,b,', 'c']"),
        ("x.s.rsplit(',')", "['é', 'b', '', 'c']"),
        ("' a  b c '.rsplit(None, 1)", "[' a  b', 'c']"),
        ("' a  b c '.split(maxsplit=1)", "['a', 'b c ']"),
        ("' a  b '.split()", "['a', 'b']"),
        ("x.s.partition(',')", "('é', ',', 'b,,c')"),
        ("x.s.rpartition(',')[0]", "é,b,"),
        ("x.s.partition(';')", "('é,b,,c', '', '')"),
        ("x.s.rpartition(';')", "('', '', 'é,b,,c')"),
        ("x.s.removeprefix('é').removesuffix('b')", ",b,,c"),
        ("x.s.index('b')", "2"),
        ("x.s.index(',', 2)", "3"),
        ("x.s.rindex(',', 0, -2)", "3"),
        ("x.s.find('é', 1)", "-1"),
        ("x.l.index('a')", "3"),
        (
            "'-7'.zfill(4) ~ 'a'.center(4, '.') ~ 'ab'.center(5, '.') ~ 'a'.rjust(2)",
            "-007.a....ab. a",
        ),
    ]);
}

#[test]
fn percent_formats_strings_and_binds_as_in_python() {
    assert_prints(&[
        ("'%s' % x.s", "é,b,,c"),
        ("'%s' % x.l", "[1e-07, 1e+16, 2.5, 'a']"),
        ("x.p % (1, None) + '!'", "1-None!"),
        ("'%(k)s %%' % x.d", "1e-05 %"),
        (
            "'%03d %.2f %5s|%r' % (7.9, 2.5, 'a', 'b')",
            "007 2.50     a|'b'",
        ),
        ("'<' ~ '%s' % x.s | upper ~ '>'", "<É,B,,C>"),
        ("('%s' % ('%s' % 1)) * 2", "11"),
        (
            "[2 * 7 % 4, 2 * -7 % 4, -7 % 3, 7 % -3, 17 % 10 % 4, \
             7 % 2 ** 2, 1 + 7 % 4 * 2, 7.5 % 2]",
            "[2, 2, 2, -2, 3, 3, 7, 1.5]",
        ),
        ("'% ~' if 4 % 2 == 0", "% ~"),
    ]);
}

#[test]
fn floats_print_as_in_python() {
    assert_prints(&[
        ("x.f", "1e-07"),
        ("1e-7", "1e-07"),
        ("x.l", "[1e-07, 1e+16, 2.5, 'a']"),
        ("x.d | string", "{'k': 1e-05}"),
        (
            "x.f ~ ' ' ~ x.d.k ~ ' ' ~ 2 * 3 ~ x.missing",
            "1e-07 1e-05 6",
        ),
        ("x.l | join(' ')", "1e-07 1e+16 2.5 a"),
        ("(x.f, 0.0001, 1e15)", "(1e-07, 0.0001, 1000000000000000.0)"),
    ]);
}

#[test]
fn what_raises_in_python_fails() {
    for expression in [
        "'a'.index('b')",
        "[1].index(2)",
        "'a'.partition('')",
        "'%s %s' % 1",
        "'%s' % (1, 2)",
        "'%' % 1",
        "1 % 0",
    ] {
        let result = render(&format!("{{{{ {expression} }}}}"), &chat(&[]));
        assert!(
            matches!(result, Err(Error::TemplateFailed(_))),
            "{expression}"
        );
    }
}
