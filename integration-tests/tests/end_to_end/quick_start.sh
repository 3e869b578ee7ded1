set -e
post() { curl -s -w ' %{http_code}\n' "http://127.0.0.1:4242$1" -d "$2"; }

mkdir -p models
jitllm convert stories260K.gguf models/stories260K.jlm
jitllmd serve -addr 127.0.0.1:4242 -models models -load stories260K.jlm -devices cpu &
for i in $(seq 60); do curl -sf http://127.0.0.1:4242/healthz && break; sleep 1; done
jitllmd models -addr 127.0.0.1:4242
post /v1/completions      '{"model":"no-such-model","prompt":"x"}'
post /v1/chat/completions '{"model":"stories260K","messages":[{"role":"user","content":"hi"}]}'
post /v1/completions      '{"model":"stories260K","prompt":"Once upon a time","max_tokens":16,"temperature":0}'
jitllmd stats -addr 127.0.0.1:4242
cp stories260K.gguf models/
jitllmd serve -addr 127.0.0.1:8081 -models models -load stories260K.gguf -devices cpu
