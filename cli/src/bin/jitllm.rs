//! Starts `jitllm`, which works on model files without a server.

fn main() -> std::process::ExitCode {
    jitllm::main::<jitllm::Local>()
}
