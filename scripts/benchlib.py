"""What the benchmark scripts share: our programs, servers on loopback, and tables."""

import argparse
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
# Loopback needs no proxy, whatever the environment says.
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))
# A server that has keys takes this one on its control routes, and the others ignore it.
ADMIN_KEY = "operator"
OPENER.addheaders = [("x-api-key", ADMIN_KEY)]


def run(*command: object, with_stderr: bool = False, folder: str | None = None) -> str:
    try:
        done = subprocess.run(
            [str(word) for word in command],
            check=False,
            capture_output=True,
            text=True,
            errors="replace",
            cwd=folder,
        )
    except OSError as error:
        sys.exit(f"cannot run {command[0]}: {error.strerror}; check the path")
    if done.returncode != 0:
        last = (done.stderr.strip().splitlines() or ["no message"])[-1]
        sys.exit(f"{Path(str(command[0])).name} ended with status {done.returncode}: {last}")
    return done.stdout + done.stderr if with_stderr else done.stdout


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def clean_up_on_sigterm() -> None:
    """Python's default would leave the servers running."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))


def default_threads() -> int:
    return len(os.sched_getaffinity(0))


def parser(description: str | None) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(description=description)
    made.add_argument("--ours", type=Path, help="the folder of jitllm's programs (default: build them)")
    return made


def programs(folder: Path | None) -> Path:
    """The folder given, or else this checkout's release build, brought up to date."""
    if folder is not None:
        return folder
    manifest = ROOT / "Cargo.toml"
    note("building")
    run("cargo", "build", "--release", "--manifest-path", manifest)
    metadata = json.loads(
        run("cargo", "metadata", "--format-version=1", "--no-deps", "--manifest-path", manifest)
    )
    return Path(metadata["target_directory"]) / "release"


@contextlib.contextmanager
def as_jlm(ours: Path, model: Path) -> Iterator[Path]:
    if model.suffix == ".jlm":
        yield model
        return
    with tempfile.TemporaryDirectory() as folder:
        converted = Path(folder) / f"{model.stem}.jlm"
        run(ours / "jitllm", "convert", model, converted)
        yield converted


@dataclass
class Server:
    address: str
    pid: int

    def get(self, path: str) -> Any:
        with OPENER.open(f"http://{self.address}{path}", timeout=30) as reply:
            return json.load(reply)

    def post(self, path: str, body: object) -> Any:
        headers = {"content-type": "application/json"}
        request = urllib.request.Request(f"http://{self.address}{path}", json.dumps(body).encode(), headers)
        with OPENER.open(request, timeout=600) as reply:
            return json.load(reply)

    def loadtest(self, ours: Path, **flags: object) -> Any:
        words = [f"-{name.replace('_', '-')}={value}" for name, value in flags.items()]
        return json.loads(run(ours / "jitllm-cli", "loadtest", "-json", "-addr", self.address, *words))


@contextlib.contextmanager
def serve(*command: object) -> Iterator[Server]:
    """Runs a server until the block ends. `{port}` in the command stands for a free port."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    words = [str(word).replace("{port}", str(port)) for word in command]
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(words, stdout=log, stderr=log)
        try:
            server, deadline = Server(f"127.0.0.1:{port}", process.pid), time.monotonic() + 300
            while not is_ready(server):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    sys.exit(f"{words[0]} did not start: {log.read().strip()[-300:]}")
                time.sleep(0.05)
            yield server
        finally:
            process.kill()
            process.wait()


def serve_ours(
    ours: Path, model: Path, threads: int, *flags: object
) -> contextlib.AbstractContextManager[Server]:
    # Synthetic prompts would flatter drafts. A later flag overrides this one.
    usual = ["-addr", "127.0.0.1:{port}", "-speculate", "off"]
    return serve(ours / "jitllmd", "serve", *usual, "-load", model, "-threads", threads, *flags)


def is_ready(server: Server) -> bool:
    try:
        server.get("/health")
    except OSError:
        return False
    return True


def print_table(titles: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    for row in [titles, ["---"] * len(titles), *rows]:
        print(f"| {' | '.join(row)} |", flush=True)
