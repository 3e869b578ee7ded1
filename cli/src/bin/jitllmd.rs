//! Starts `jitllmd`, which is the server, its pager and its workers.

fn main() -> std::process::ExitCode {
    jitllm::main::<jitllm::Daemon>()
}
