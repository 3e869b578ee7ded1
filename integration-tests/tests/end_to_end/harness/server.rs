//! Sends requests to a running `jitllmd serve`, and reads its state.

use std::fs;
use std::os::unix::fs::MetadataExt;

use serde_json::Value;

use super::{Call, Frozen, Process, Reply, Sandbox, Signal, list, number, signal, tiny, wait_for};

pub struct Server {
    pub process: Process,
    pub address: String,
    pub sandbox: Sandbox,
}

impl Server {
    /// Serves the `tiny` model, already loaded.
    pub fn tiny(flags: &str) -> Self {
        Sandbox::with(&tiny()).serve(&format!("-load tiny {flags}"))
    }

    pub fn of(sandbox: &Sandbox, process: Process) -> Self {
        Self {
            address: process.wait_for_log("listening on http://"),
            process,
            sandbox: sandbox.clone(),
        }
    }

    pub fn call(&self, route: &str, headers: &[&str], body: &[u8]) -> Reply {
        Call::send(&self.address, route, headers, body).reply()
    }

    pub fn get(&self, path: &str) -> Reply {
        self.call(&format!("GET {path}"), &[], b"")
    }

    /// Sends `body` to the route that it is for, under this request id, and does not wait.
    pub fn send(&self, id: &str, body: &Value) -> Call {
        let route = if body.get("messages").is_some() {
            "POST /v1/chat/completions"
        } else {
            "POST /v1/completions"
        };
        let headers = [
            "Content-Type: application/json",
            &format!("X-Request-Id: {id}"),
        ];
        Call::send(&self.address, route, &headers, body.to_string().as_bytes())
    }

    /// Also waits until the request is in `stage`.
    #[track_caller]
    pub fn send_until(&self, id: &str, body: &Value, stage: &str) -> Call {
        let call = self.send(id, body);
        wait_for(|| self.held(id), |request| request["stage"] == stage);
        call
    }

    /// Returns once the first `place` has been taken, which a frozen worker does not hold up.
    pub fn wait_for_saved_placement(&self) {
        let state = self.sandbox.path(".local/state/jitllm/models.json");
        wait_for(|| state.exists(), |is_saved| *is_saved);
    }

    /// Queues all `bodies`, in order, before the worker can start on any.
    pub fn burst(&self, bodies: &[Value]) -> Vec<Value> {
        let frozen = Frozen::new(self.worker_pid());
        let queue = |(index, body)| self.send_until(&format!("burst-{index}"), body, "queued");
        let calls: Vec<_> = bodies.iter().enumerate().map(queue).collect();
        drop(frozen);
        calls.into_iter().map(|call| call.reply().ok()).collect()
    }

    pub fn post(&self, body: &Value) -> Reply {
        self.send("unnamed", body).reply()
    }

    #[track_caller]
    pub fn generate(&self, body: &Value) -> Value {
        self.post(body).ok()
    }

    pub fn embed(&self, body: &Value) -> Reply {
        self.post_to("/v1/embeddings", body)
    }

    pub fn post_to(&self, path: &str, body: &Value) -> Reply {
        self.call(&format!("POST {path}"), &[], body.to_string().as_bytes())
    }

    /// Runs a verb of `jitllm-cli`.
    pub fn cli(&self, line: &str) -> Process {
        self.sandbox
            .run(&format!("jitllm-cli {line} -addr {}", self.address))
    }

    /// Of the first loaded model.
    pub fn stats(&self) -> Value {
        self.get("/jitllm/v1/stats").ok()["models"][0].clone()
    }

    /// Null unless this model is loaded.
    pub fn stats_of(&self, id: &str) -> Value {
        let stats = self.get("/jitllm/v1/stats").ok();
        list(&stats["models"])
            .iter()
            .find(|model| model["id"] == id)
            .cloned()
            .unwrap_or_default()
    }

    /// The memory of all frames, as the kernel counts it.
    pub fn frame_bytes(&self) -> u64 {
        let descriptors = fs::read_dir(format!("/proc/{}/fd", self.pager_pid()))
            .unwrap()
            .map(|fd| fd.unwrap().path());
        let frames = descriptors.filter(|fd| {
            fs::read_link(fd).is_ok_and(|to| to.to_string_lossy().contains("jitllm-frames"))
        });
        frames
            .filter_map(|fd| fd.metadata().ok())
            .map(|file| file.blocks() * 512)
            .sum()
    }

    /// The stats, once no request or KV block is held.
    #[track_caller]
    pub fn idle_stats(&self) -> Value {
        let gauges = [
            "requests_held",
            "sessions",
            "live",
            "waiting",
            "kv_used_bytes",
        ];
        wait_for(
            || self.stats(),
            |stats| gauges.iter().all(|gauge| stats[gauge] == 0),
        )
    }

    /// Null unless the server holds this request.
    pub fn held(&self, id: &str) -> Value {
        let held = self.get("/jitllm/v1/requests").ok();
        list(&held["requests"])
            .iter()
            .find(|request| request["id"] == id)
            .cloned()
            .unwrap_or_default()
    }

    pub fn worker_pid(&self) -> i32 {
        number(&self.stats()["worker_pid"]) as i32
    }

    pub fn pager_pid(&self) -> i32 {
        number(&self.get("/jitllm/v1/stats").ok()["pager"]["pid"]) as i32
    }

    /// Stops it in good order, which writes out the disk cache.
    #[track_caller]
    pub fn stop(self) {
        signal(self.process.pid(), Signal::SIGTERM);
        self.process.ok();
    }
}
