//! Starts `jitllm-cli`, which talks to a running server.

fn main() -> std::process::ExitCode {
    jitllm::main::<jitllm::Client>()
}
