"""Codex and Claude Code, as released, carry out a scripted task with real tools."""

import base64
import json
import os
import subprocess
from pathlib import Path

import claude_agent_sdk
import codex_cli_bin
import pytest
import requests
from script import Call, Script

PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="


def run(command, folder, **variables):
    environment = {"PATH": os.environ["PATH"], "HOME": str(folder.parent), **variables}
    options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": 300}
    done = subprocess.run(command, cwd=folder, env=environment, check=False, **options)
    print(done.stdout[-2000:], done.stderr[-2000:])
    return done


class Codex:
    program = Path(codex_cli_bin.__file__).parent / "bin/codex"

    def shell(self, command):
        return Call("exec_command", {"cmd": command})

    def special_steps(self, picture):
        return [Call("view_image", {"path": str(picture)}), Call("close_agent", {"target": "nobody"})]

    def is_compaction(self, body):
        return json.loads(body["client_metadata"]["x-codex-turn-metadata"])["request_kind"] == "compaction"

    def work(self, url, folder, context):
        home = folder.parent / ".codex"
        home.mkdir()
        (home / "config.toml").write_text(f"""
            model = "tiny"
            model_provider = "jitllm"
            model_context_window = {context}
            sandbox_mode = "danger-full-access"
            check_for_update_on_startup = false
            analytics.enabled = false
            [model_providers.jitllm]
            name = "jitllm"
            base_url = "{url}/v1"
            wire_api = "responses"
        """)
        return run([self.program, "exec", "--skip-git-repo-check", "Write the notes."], folder)


class ClaudeCode:
    program = Path(claude_agent_sdk.__file__).parent / "_bundled/claude"

    def shell(self, command):
        return Call("Bash", {"command": command})

    def special_steps(self, picture):
        return [
            Call("Read", {"file_path": str(picture)}),
            Call("ToolSearch", {"query": "select:NotebookEdit"}),
        ]

    def is_compaction(self, body):
        return "a <summary> block" in json.dumps(body["messages"][-2:])

    def work(self, url, folder, context):
        return run(
            [self.program, "-p", "Write the notes.", "--allowedTools", "Bash,Read"],
            folder,
            ANTHROPIC_BASE_URL=url,
            ANTHROPIC_API_KEY="unused",
            ANTHROPIC_MODEL="tiny",
            ANTHROPIC_DEFAULT_HAIKU_MODEL="tiny",
            CLAUDE_CODE_MAX_RETRIES="0",
            CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC="1",
        )


@pytest.fixture(params=[Codex, ClaudeCode])
def agent(request):
    return request.param()


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "work").mkdir()
    return tmp_path / "work"


def carry_out(agent, server, folder, steps):
    script = Script(os.environ[server], [*steps, "All is written."], agent.is_compaction)
    context = requests.get(f"{script.server}/v1/models/tiny", timeout=60).json()["max_model_len"]
    with script.listening() as url:
        done = agent.work(url, folder, context)
    assert done.returncode == 0 and "All is written." in done.stdout
    assert not script.steps
    return script.exchanges


def test_a_task_is_finished_and_each_later_prompt_is_cached(agent, folder):
    picture = folder / "picture.png"
    picture.write_bytes(base64.b64decode(PIXEL))
    writes = [agent.shell(f"echo {word} | tee -a notes") for word in ["one", "two", "three"]]
    exchanges = carry_out(agent, "URL", folder, [writes[0], *agent.special_steps(picture), *writes[1:]])
    assert (folder / "notes").read_text() == "one\ntwo\nthree\n"
    assert [exchange.status for exchange in exchanges] == [200] * 6
    assert "became a note" in exchanges[-1].reply
    assert "unsupported call" not in json.dumps(exchanges[-1].request)
    shares = [exchange.cached_share for exchange in exchanges[1:]]
    print("cached:", [f"{share:.3f}" for share in shares])
    assert min(shares) >= 0.9


def test_an_overflow_makes_the_agent_compact_and_go_on(agent, folder):
    outputs = ["1000 1999"] * 5 + ["1000 4999", "1 2", "1 2"]
    steps = [agent.shell(f"echo {step} >> notes; seq {range_}") for step, range_ in enumerate(outputs, 1)]
    exchanges = carry_out(agent, "SHORT_URL", folder, steps)
    assert (folder / "notes").read_text().split() == list("12345678")
    kinds = "".join("o" if one.has_overflowed else "c" if one.is_compaction else "." for one in exchanges)
    print("turns, overflows and compactions:", kinds)
    # Codex counts tokens by itself, and compacts before it sends a prompt that would overflow.
    assert (".c." if isinstance(agent, Codex) else "oc.") in kinds


def test_codex_understands_an_overflow_that_it_did_not_foresee(folder):
    agent = Codex()
    script = Script(os.environ["SHORT_URL"], [agent.shell("seq 1000 1999")] * 9, agent.is_compaction)
    with script.listening() as url:
        done = agent.work(url, folder, context=200_000)
    assert "ran out of room" in done.stderr
    assert sum(exchange.has_overflowed for exchange in script.exchanges) == 1
