//! Tests `/metrics` as Prometheus reads it, and the dashboard and alerts in `deploy/`.

use std::fs;
use std::net::TcpListener;

use crate::harness::*;

const DEPLOY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../deploy");

fn total(text: &str, start: &str) -> f64 {
    let lines = text.lines().filter(|line| {
        line.strip_prefix("jitllm_")
            .is_some_and(|rest| rest.starts_with(start))
    });
    lines
        .map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap())
        .sum()
}

#[test]
fn metrics_count_what_happened_and_pass_promtool() {
    let server = Server::tiny("-revision v1");
    for _ in 0..2 {
        server.generate(&greedy(ids(1, 40), 5));
    }
    server
        .post(&to("a secret", &greedy("The", 1)))
        .error(404, &[]);
    let text = wait_for(
        || server.get("/metrics").text(),
        |text| total(text, "requests_total") == 3.0 && total(text, "num_requests_running") == 0.0,
    );
    let expected = [
        ("time_to_first_token_seconds_count", 2.0),
        ("inter_token_latency_seconds_count", 8.0),
        ("request_prompt_tokens_sum", 80.0),
        ("generation_tokens_total", 10.0),
        ("prefix_cache_hits_total", 39.0),
        ("model_info{model=\"tiny\",revision=\"v1\"", 1.0),
    ];
    assert_eq!(
        expected.map(|(name, _)| (name, total(&text, name))),
        expected
    );
    assert!(
        total(&text, "device_busy_seconds_total") > 0.0
            && total(&text, "pager_read_bytes_total") > 0.0
            && !text.contains("secret")
    );
    let documented = include_str!("../../../docs/monitoring.md");
    let names = text
        .lines()
        .filter_map(|line| line.strip_prefix("# TYPE jitllm_")?.split(' ').next());
    for name in names {
        assert_contains(documented, &[&format!("`{name}`")]);
    }

    fs::write(server.sandbox.path("metrics"), &text).unwrap();
    Process::start(
        server
            .sandbox
            .command("promtool check metrics")
            .stdin(fs::File::open(server.sandbox.path("metrics")).unwrap()),
    )
    .ok();
    server
        .sandbox
        .run(&format!(
            "promtool test rules {DEPLOY}/prometheus/alerts.test.yml"
        ))
        .ok();
}

#[test]
fn prometheus_finds_a_series_for_every_selector_of_the_dashboard_and_the_alerts() {
    let server = Server::tiny("");
    let read = |name: &str| fs::read_to_string(format!("{DEPLOY}/{name}")).unwrap();
    server.generate(&greedy("The", 3));
    let config = read("prometheus/prometheus.yml")
        .replace("127.0.0.1:4242", &server.address)
        .replace("15s", "200ms");
    fs::write(server.sandbox.path("prometheus.yml"), config).unwrap();
    fs::write(
        server.sandbox.path("alerts.yml"),
        read("prometheus/alerts.yml"),
    )
    .unwrap();
    let address = TcpListener::bind("127.0.0.1:0")
        .unwrap()
        .local_addr()
        .unwrap()
        .to_string();
    let prometheus = server.sandbox.run(&format!(
        "prometheus --config.file=prometheus.yml --storage.tsdb.path=series \
         --web.listen-address={address}"
    ));
    prometheus.wait_for_log("Server is ready");
    let query = |text: &str| {
        let form: String = text.bytes().map(|byte| format!("%{byte:02x}")).collect();
        let reply = server
            .sandbox
            .run(&format!(
                "curl -sf http://{address}/api/v1/query -d query={form}"
            ))
            .json();
        list(&reply["data"]["result"]).len()
    };
    wait_for(|| query("jitllm_model_info"), |series| *series > 0);

    let dashboard: Value = serde_json::from_str(
        &read("grafana/jitllm.json")
            .replace("$model", ".+")
            .replace("$__rate_interval", "1m"),
    )
    .unwrap();
    let panels: Vec<_> = list(&dashboard["panels"])
        .iter()
        .flat_map(|panel| list(&panel["targets"]))
        .map(|target| string(&target["expr"]))
        .collect();
    for expression in &panels {
        query(expression);
    }
    let all = panels.join(" ") + &read("prometheus/alerts.yml");
    let selector = |(start, _)| {
        let rest: &str = &all[start..];
        let end = rest
            .find(|c: char| !c.is_ascii_alphanumeric() && c != '_')
            .unwrap();
        &rest[..if rest[end..].starts_with('{') {
            rest.find('}').unwrap() + 1
        } else {
            end
        }]
    };
    let selectors: std::collections::BTreeSet<_> =
        all.match_indices("jitllm_").map(selector).collect();
    assert!(selectors.len() > 30);
    for selector in selectors {
        assert!(query(selector) > 0, "{selector}");
    }
}
