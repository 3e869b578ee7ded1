//! Tests that the gateway's work grows no faster than its input. They compare its CPU time at two
//! sizes, which depends neither on the machine's speed nor on its load.

use std::fs;

use crate::harness::*;

/// Takes only turns that alternate, so that the gateway must join all others.
const STRICT_TEMPLATE: &str = "{% for m in messages %}\
    {% if m.role != ['user', 'assistant'][loop.index0 % 2] %}{{ raise_exception('order') }}\
    {% endif %}{{ m.content }}{% endfor %}";

/// In hundredths of a second.
fn cpu_ticks(server: &Server) -> u64 {
    let stat = fs::read_to_string(format!("/proc/{}/stat", server.process.pid())).unwrap();
    let fields = stat.rsplit_once(") ").unwrap().1.split(' ');
    let user_and_system = fields.skip(11).take(2);
    user_and_system.map(|n| n.parse::<u64>().unwrap()).sum()
}

fn ticks_of(server: &Server, work: impl FnOnce()) -> u64 {
    let before = cpu_ticks(server);
    work();
    cpu_ticks(server) - before
}

/// Ten times the input may take 25 times as long. Quadratic work takes a hundred times.
#[track_caller]
fn assert_linear(size: usize, mut ticks: impl FnMut(usize) -> u64) {
    let (small, large) = (ticks(size / 10), ticks(size));
    println!("{small} ticks, and {large} for {size}");
    assert!(large < 25 * (small + 2));
}

#[test]
fn a_long_run_of_turns_is_joined_in_linear_time() {
    let sandbox = Sandbox::with(&tiny());
    fs::write(sandbox.path("strict.jinja"), STRICT_TEMPLATE).unwrap();
    let server = sandbox.serve("-load tiny -max-seq 64 -chat-template strict.jinja");
    let ticks = |route: &str, messages: Vec<Value>, reason: &str| {
        let body = chat(messages.into());
        ticks_of(&server, || {
            server.post_to(route, &body).error(400, &[reason]);
        })
    };
    for role in ["user", "system"] {
        let turn = json!({"role": role, "content": "word ".repeat(20)});
        assert_linear(60_000, |count| {
            let turns = vec![turn.clone(); count];
            ticks("/v1/chat/completions", turns, "context")
        });
    }
    let image = json!({"type": "image", "source": {"type": "base64", "data": ""}});
    let turn = json!({"role": "user", "content": [image]});
    assert_linear(10_000, |count| {
        ticks("/v1/messages", vec![turn.clone(); count], "only text")
    });
}

#[test]
fn keys_are_read_in_linear_time_and_found_in_constant_time() {
    let sandbox = Sandbox::with(&tiny());
    let mut lookups = Vec::new();
    assert_linear(100_000, |count| {
        let keys = String::from_iter((0..count).map(|index| format!("secret-{index}\n")));
        fs::write(sandbox.path("keys"), keys).unwrap();
        let server = sandbox.serve("-api-key-file keys");
        let start = cpu_ticks(&server);
        lookups.push(ticks_of(&server, || {
            for (key, status) in [("secret-7", 200), ("unknown", 401)].repeat(50) {
                let header = format!("x-api-key: {key}");
                assert_eq!(
                    server.call("GET /v1/models", &[&header], b"").status,
                    status
                );
            }
        }));
        start
    });
    assert!(lookups[1] < 3 * (lookups[0] + 5), "{lookups:?}");
}
