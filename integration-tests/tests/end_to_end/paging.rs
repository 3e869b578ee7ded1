//! Tests one model under a budget that is smaller than its weights.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use crate::harness::*;

/// Untied, tied, with experts, and with matrices that span pages.
fn shapes() -> [Sandbox; 4] {
    let mixture = TinyModel {
        weights: WeightType::Q8_0,
        layers: 6,
        ffn_width: 64,
        experts: Some((8, 3)),
        ..deep()
    };
    let wide = TinyModel {
        layers: 2,
        width: 256,
        ffn_width: 5632,
        ..deep()
    };
    [
        deep(),
        TinyModel {
            tied: true,
            weights: WeightType::Q4_0,
            ..deep()
        },
        mixture,
        wide,
    ]
    .map(|model| Sandbox::with(&model))
}

/// From the smallest that works to nearly all of the weights.
fn budgets(sandbox: &Sandbox) -> [u64; 4] {
    let least = sandbox.info("tiny", "least_bytes");
    let weights = sandbox.info("tiny", "weight_bytes");
    assert!(least < weights);
    [0, 30, 70, 99].map(|percent| least + (weights - least) * percent / 100)
}

#[test]
fn the_bits_are_the_same_at_every_budget() {
    for sandbox in shapes() {
        let bodies = [greedy(ids(1, 40), 8), seeded(ids(2, 5), 12)];
        let resident = sandbox.serve("");
        let expected = bodies.each_ref().map(|body| bits(&resident.generate(body)));
        for budget in budgets(&sandbox) {
            let server = sandbox.serve(&format!("-load tiny -threads 2 -maxmem {budget}"));
            assert_eq!(
                server.burst(&bodies).iter().map(bits).collect::<Vec<_>>(),
                expected,
                "{budget}"
            );
            let stats = server.stats();
            assert!(
                stats["fits"] == false && server.frame_bytes() <= budget,
                "{stats}"
            );
        }
    }
}

#[test]
fn the_bits_are_the_same_while_the_budget_moves_and_a_twin_shares_the_frames() {
    for sandbox in shapes() {
        fs::hard_link(
            sandbox.path("models/tiny.jlm"),
            sandbox.path("models/twin.jlm"),
        )
        .unwrap();
        let server = sandbox.serve("-load tiny -load twin -no-prefix-cache");
        let body = greedy(ids(1, 9), 10);
        let expected = bits(&server.generate(&body));
        let _running = server.send_until("running", &to("twin", &endless()), "decode");
        let [least, small, large, nearly] = budgets(&sandbox);
        for budget in [large, least, 1 << 30, small, nearly] {
            let call = server.send("compared", &body);
            server
                .cli(&format!("place -model tiny -maxmem {budget}"))
                .ok();
            let held = server.frame_bytes();
            assert!(
                held <= budget,
                "{held} bytes are held under a budget of {budget}"
            );
            assert_eq!(bits(&call.reply().ok()), expected, "{budget}");
        }
    }
}

#[test]
fn stats_and_replies_tell_what_is_read() {
    let sandbox = Sandbox::with(&deep());
    let weights = sandbox.info("tiny", "weight_bytes");
    let server = sandbox.serve(&format!("-load tiny -maxmem {}", weights / 2));
    assert_contains(&server.cli("stats").ok(), &["PAGES -- ", " read per token"]);
    let before = server.stats();
    // Eight streams share each pass over the weights.
    let reply = server.generate(&with(&seeded("The", 100), json!({"n": 8})));
    let after = server.idle_stats();
    let grown = |figure: &str| number(&after[figure]) - number(&before[figure]);
    let measured = grown("read_bytes") / grown("steps");
    let stated = number(&after["read_bytes_per_token"]);
    assert!(
        grown("steps") < 200.0 && (measured / stated - 1.0).abs() < 0.25,
        "{measured} against {stated}"
    );
    assert!((0.5..0.8).contains(&(stated / weights as f64)));
    assert!(
        (1e-3..number(&reply["jitllm"]["total_ms"]))
            .contains(&number(&reply["jitllm"]["paging_ms"]))
    );

    server.cli("place -model tiny -maxmem auto").ok();
    let whole = wait_for(
        || server.stats(),
        |stats| stats["resident_blocks"] == 12 && stats["frames"] == 14,
    );
    assert_eq!(
        server.generate(&greedy("One", 20))["jitllm"]["paging_ms"],
        0.0
    );
    assert!(whole["fits"] == true && server.stats()["read_bytes"] == whole["read_bytes"]);
}

#[test]
fn a_budget_below_the_smallest_is_refused_with_that_figure() {
    let sandbox = Sandbox::with(&deep());
    let least = sandbox.info("tiny", "least_bytes");
    let below = least - 1;
    let figure = format!("{}K", least >> 10);
    sandbox
        .try_serve(&format!("-load tiny -maxmem {below}"))
        .fails(1, &["-maxmem", &figure]);
    sandbox
        .run(&format!("jitllm run -maxmem {below} models/tiny.jlm Once"))
        .fails(1, &[&figure]);
    let run = |flags: &str| {
        sandbox
            .run(&format!("jitllm run {flags} models/tiny.jlm Once"))
            .ok()
    };
    assert_eq!(run(&format!("-maxmem {figure}")), run(""));
    for loaded in ["", "-load tiny"] {
        let server = sandbox.serve(loaded);
        server
            .cli(&format!("place -model tiny -maxmem {below}"))
            .fails(1, &[&figure]);
        server
            .cli(&format!("place -model tiny -maxmem {below} -dry-run"))
            .fails(1, &[&figure]);
        server.generate(&greedy("The", 1));
        assert_eq!(server.stats()["fits"], true);
    }
}

#[test]
fn a_dry_run_predicts_and_changes_nothing() {
    let sandbox = Sandbox::with(&deep());
    let half = sandbox.info("tiny", "weight_bytes") / 2;
    for loaded in ["", "-load tiny"] {
        let server = sandbox.serve(loaded);
        let predict = |size: u64| {
            server
                .cli(&format!("place -model tiny -maxmem {size} -dry-run -json"))
                .json()["predictions"][0]
                .take()
        };
        let paged = predict(half);
        let whole = predict(1 << 30);
        assert_eq!(
            (
                &paged["fits"],
                &whole["fits"],
                &whole["read_bytes_per_token"]
            ),
            (&json!(false), &json!(true), &json!(0))
        );
        let disk_limit =
            number(&paged["disk_bytes_per_second"]) / number(&paged["read_bytes_per_token"]);
        assert!((1e-3..=disk_limit * 1.001).contains(&number(&paged["tokens_per_second"])));
        assert_eq!(server.stats().is_null(), loaded.is_empty());
        server.generate(&greedy("The", 1));
        assert!(server.stats()["fits"] == true && server.stats()["evictions"] == 0);
    }
}

#[test]
fn host_mem_alone_makes_a_model_page_and_doctor_says_so() {
    let sandbox = Sandbox::with(&deep());
    let cap = sandbox.info("tiny", "weight_bytes") * 3 / 5;
    let body = greedy(ids(1, 300), 20);
    let server = sandbox.serve(&format!("-host-mem {cap}"));
    assert_eq!(
        bits(&server.generate(&body)),
        bits(&sandbox.serve("").generate(&body))
    );
    let pager = server.get("/jitllm/v1/stats").ok()["pager"].take();
    assert!(server.frame_bytes() + number(&pager["reserved_bytes"]) as u64 <= cap);

    let doctor = |cap: &str| sandbox.run(&format!("jitllm doctor models/tiny.jlm -host-mem {cap}"));
    let report = doctor(&cap.to_string()).json();
    assert_eq!(
        (&report["model"]["fits"], &report["problems"][0]["code"]),
        (&json!(false), &json!("model_pages"))
    );
    let advised = string(&report["problems"][0]["next"])
        .rsplit(' ')
        .next()
        .unwrap();
    assert_eq!(
        sandbox
            .serve(&format!("-load tiny -host-mem {advised}"))
            .stats()["fits"],
        true
    );
    let refusal = sandbox.try_serve("-load tiny -host-mem 1M");
    refusal.fails(1, &["raise -host-mem to "]);
    sandbox.serve(&format!(
        "-load tiny -host-mem {}",
        refusal.stderr().rsplit(' ').next().unwrap()
    ));
    doctor("1M").fails(1, &["-host-mem"]);
}

#[test]
fn a_file_that_is_damaged_while_it_is_paged_is_never_served() {
    let sandbox = Sandbox::with(&deep());
    let path = sandbox.path("models/tiny.jlm");
    let flags = format!("-maxmem {}", sandbox.info("tiny", "least_bytes"));
    let server = sandbox.serve(&flags);
    let whole = fs::read(&path).unwrap();
    let overwrite = |file: File| {
        file.write_all_at(&[0; 4096], whole.len() as u64 / 2)
            .unwrap()
    };
    let cut = |file: File| file.set_len(whole.len() as u64 / 2).unwrap();
    let expected = bits(&server.generate(&greedy("The", 4)));
    for damage in [&overwrite as &dyn Fn(File), &cut] {
        damage(File::options().write(true).open(&path).unwrap());
        server
            .post(&greedy("The", 4))
            .error(500, &["tiny.jlm", "convert it again"]);
        fs::write(&path, &whole).unwrap();
        assert_eq!(bits(&server.generate(&greedy("The", 4))), expected);
    }
    // Converting again makes a new file, and the pager still has the damaged one open.
    cut(File::options().write(true).open(&path).unwrap());
    server.post(&greedy("The", 4)).error(500, &["cut short"]);
    sandbox.add("tiny", &deep());
    assert_eq!(bits(&server.generate(&greedy("The", 4))), expected);
}
