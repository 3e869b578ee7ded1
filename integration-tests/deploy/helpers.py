import json
import subprocess
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def run(*words, check=True, **options):
    done = subprocess.run(
        [str(word) for word in words], check=False, capture_output=True, text=True, **options
    )
    assert not check or done.returncode == 0, f"{words}:\n{done.stdout}{done.stderr}"
    return done.stdout.strip()


def succeeds(*words):
    try:
        return subprocess.run(words, check=False, capture_output=True).returncode == 0
    except OSError:
        return False


def wait_for(look, what):
    deadline = time.monotonic() + 90
    while not (seen := look()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.2)
    return seen


class Chat:
    """A stream that has begun. `curl` is the start of a command that reaches the server."""

    def __init__(self, curl, address, tokens, key=""):
        body = {
            "model": "tiny",
            "messages": [{"role": "user", "content": "Hello"}],
            "stream": True,
            "max_tokens": tokens,
            "ignore_eos": True,
            "seed": 1,
            "return_token_ids": True,
        }
        flags = ["-sSN", "--noproxy", "*", "--max-time", "180", "-H", f"Authorization: Bearer {key}"]
        url = f"http://{address}/v1/chat/completions"
        self.process = subprocess.Popen(
            [*curl, *flags, url, "-d", json.dumps(body)], stdout=subprocess.PIPE, text=True
        )
        self.first = self.process.stdout.readline()
        assert self.first.startswith("data: "), self.first

    def finish(self):
        """Its tokens, and its `jitllm` object."""
        with self.process:
            lines = [
                line.removeprefix("data: ")
                for line in [self.first, *self.process.stdout]
                if line.startswith("data: ")
            ]
        assert lines.pop() == "[DONE]\n", lines[-2:]
        chunks = [json.loads(line) for line in lines]
        return [token for chunk in chunks for token in chunk["choices"][0].get("token_ids", [])], chunks[-1][
            "jitllm"
        ]


def long_reply(start):
    """The tokens of an undisturbed reply that takes this machine long enough to disturb."""
    count = 1000
    while True:
        tokens, timing = start(count).finish()
        assert len(tokens) == count
        if timing["decode_ms"] > 4000:
            return tokens
        count = count * 3 // 2
