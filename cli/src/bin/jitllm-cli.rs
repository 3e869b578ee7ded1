fn main() -> std::process::ExitCode {
    jitllm::main::<jitllm::Client>()
}
