import json
import os
import shutil
import urllib.parse

import pytest
from helpers import ROOT, Chat, long_reply, run, succeeds, wait_for

FOLDER = ROOT / "deploy/compose"
PROJECT = f"jitllm-test-{os.getpid()}"
KEY = "a-key-for-clients"

# Its `cargo` installs this checkout's build, since a second build would take a quarter of an hour.
BUILDER = """
COPY jitllm jitllmd jitllm-cli /built/
RUN printf '#!/bin/sh\\ntest -f "$4/Cargo.toml" && mkdir -p "$6" && cp -r /built "$6/bin"' > /usr/bin/cargo && chmod +x /usr/bin/cargo
"""
PROMETHEUS = """
ENTRYPOINT ["prometheus", "--config.file=/etc/prometheus/prometheus.yml", "--storage.tsdb.path=/prometheus"]
"""


class Stack:
    def __init__(self, variables):
        self.program = (
            ["docker", "compose"] if succeeds("docker", "compose", "version") else ["docker-compose"]
        )
        self.variables = variables

    def __call__(self, *words, files=(), check=True):
        paths = [word for name in ["docker-compose.yml", *files] for word in ("-f", FOLDER / name)]
        return run(
            *self.program, "-p", PROJECT, *paths, *words, env={**os.environ, **self.variables}, check=check
        )

    def cli(self, *words):
        return json.loads(self("exec", "-T", "gateway", "jitllm-cli", *words, "-json"))

    def chat(self, tokens):
        return Chat(["curl"], self.gateway, tokens, KEY)

    def ask_prometheus(self, path):
        reply = run("curl", "-sf", "--noproxy", "*", f"http://{self.prometheus}/api/v1/{path}", check=False)
        return json.loads(reply or "{}").get("data", {})

    def inspect(self, service):
        return json.loads(run("docker", "inspect", self("ps", "-q", service)))[0]


@pytest.fixture(scope="module")
def stack(debian, models, tmp_path_factory):
    context = tmp_path_factory.mktemp("context")
    for program in ["jitllm", "jitllmd", "jitllm-cli"]:
        shutil.copy(ROOT / "target/debug" / program, context)
    images = {name: f"{PROJECT}-{name.lower()}" for name in ["IMAGE", "BUILD_IMAGE", "PROMETHEUS_IMAGE"]}
    for name, steps in [("BUILD_IMAGE", BUILDER), ("PROMETHEUS_IMAGE", PROMETHEUS)]:
        (context / "Dockerfile").write_text(f"FROM {debian}{steps}")
        run("docker", "build", "--tag", images[name], context)
    # The machine's own network, because a container may have no way to its package mirror.
    (context / "network.yml").write_text("services: {pager: {build: {network: host}}}")
    keys = {"JITLLM_API_KEY": KEY, "JITLLM_ADMIN_KEY": "a-key-for-operators"}
    any_port = {"GATEWAY_ADDR": "127.0.0.1:0", "PROMETHEUS_ADDR": "127.0.0.1:0"}
    stack = Stack(
        {**images, **keys, **any_port, "BASE_IMAGE": debian, "MODELS": str(models), "JITLLM_LOAD": "tiny"}
    )
    try:
        stack("build", files=[context / "network.yml"])
        stack("up", "--detach", "pager", "gateway", "prometheus")
        wait_for(
            lambda: stack.inspect("gateway")["State"]["Health"]["Status"] == "healthy", "a healthy gateway"
        )
        stack.gateway, stack.prometheus = (
            stack("port", "gateway", "4242"),
            stack("port", "prometheus", "9090"),
        )
        yield stack
    finally:
        print(stack("logs", check=False))
        stack("down", "--volumes", check=False)
        run("docker", "rmi", *images.values(), check=False)


def test_a_streamed_chat_shows_its_ttft_in_prometheus(stack):
    tokens, timing = stack.chat(20).finish()
    assert len(tokens) == 20
    query = urllib.parse.quote('jitllm_time_to_first_token_seconds_sum{model="tiny"} > 0')
    [sample] = wait_for(lambda: stack.ask_prometheus(f"query?query={query}").get("result"), "the sample")
    assert float(sample["value"][1]) * 1000 == pytest.approx(timing["ttft_ms"], abs=1)
    alerts = [rule["name"] for group in stack.ask_prometheus("rules")["groups"] for rule in group["rules"]]
    assert "JitllmWorkersRestart" in alerts


def test_the_containers_are_not_root_and_need_a_key(stack):
    assert [stack("exec", "-T", service, "id", "-u") for service in ["pager", "gateway"]] == ["4242"] * 2
    assert "invalid_api_key" in run("curl", "-s", "--noproxy", "*", f"http://{stack.gateway}/v1/models")


def test_place_moves_a_budget(stack, models):
    expected, _ = stack.chat(20).finish()
    least = json.loads(run(ROOT / "target/debug/jitllm", "info", models / "tiny.jlm", "-json"))["least_bytes"]
    stack.cli("place", "-model", "tiny", "-maxmem", least)
    assert stack.chat(20).finish()[0] == expected
    [model] = stack.cli("stats")["models"]
    assert model["resident_bytes"] <= model["budget_bytes"] == least
    stack.cli("place", "-model", "tiny", "-maxmem", "auto")
    assert stack.cli("stats")["models"][0]["budget_bytes"] > least


def test_a_stream_outlasts_a_restart_of_the_pagers_container(stack):
    expected, pager = long_reply(stack.chat), stack.inspect("pager")
    chat = stack.chat(len(expected))
    run("docker", "restart", pager["Id"])
    tokens, timing = chat.finish()
    assert tokens == expected
    assert timing["worker_restarts"] >= 1
    assert stack.inspect("pager")["State"]["StartedAt"] != pager["State"]["StartedAt"]


@pytest.mark.parametrize(("override", "grants"), [("nvidia.yml", "graphics"), ("mesa.yml", "/dev/dri")])
def test_compose_accepts_a_gpu_override(stack, override, grants):
    assert grants in Stack({**stack.variables, "RENDER_GID": "110"})("config", files=[override])
