//! Waits for a server's faults to show, and to pass.

use super::{Server, wait_for};

impl Server {
    /// The series of `jitllm_fault` that are 1.
    fn faults(&self) -> Vec<String> {
        let metrics = self.get("/metrics").text();
        let faults = metrics
            .lines()
            .filter(|line| line.starts_with("jitllm_fault{"));
        faults
            .filter(|line| line.ends_with(" 1"))
            .map(Into::into)
            .collect()
    }

    /// Until the metric has this kind, and `jitllm-cli health` says all of `parts`. Returns the
    /// latter's exit status.
    #[track_caller]
    pub fn wait_for_fault(&self, kind: &str, parts: &[&str]) -> Option<i32> {
        let label = format!("kind=\"{kind}\"");
        wait_for(
            || self.faults(),
            |all| all.iter().any(|one| one.contains(&label)),
        );
        let health = || {
            let process = self.cli("health");
            (process.wait(), process.stderr())
        };
        wait_for(health, |(_, said)| {
            parts.iter().all(|part| said.contains(part))
        })
        .0
    }

    #[track_caller]
    pub fn wait_until_no_fault(&self) {
        let look = || (self.faults(), self.get("/health").text());
        wait_for(look, |(faults, health)| {
            faults.is_empty() && health == r#"{"status":"ok"}"#
        });
    }
}
