"""Stand-ins for the published images, made from Debian's packages so that no registry is needed."""

import json
import os
import platform
import shutil
from pathlib import Path

import pytest
from helpers import ROOT, run, succeeds

PACKAGES = "systemd,systemd-sysv,dbus,curl,ca-certificates,libvulkan1,mesa-vulkan-drivers,libegl1,libxext6,prometheus"


@pytest.fixture(scope="session")
def engine():
    if not succeeds("docker", "info"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("no Docker engine answers")


@pytest.fixture(scope="session")
def package():
    return Path(run(ROOT / "scripts/package", "--debug").splitlines()[-1])


@pytest.fixture(scope="session")
def models(package, tmp_path_factory):
    """A folder with `tiny.jlm`, whose context is long enough for a stream of many seconds."""
    source, folder = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("models")
    shutil.copytree(ROOT / "integration-tests/reference/llama-bpe", source, dirs_exist_ok=True)
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps({**config, "max_position_embeddings": 1 << 17}))
    run(ROOT / "target/debug/jitllm", "convert", source, folder / "tiny.jlm")
    folder.chmod(0o755)
    return folder


@pytest.fixture(scope="session")
def debian(engine):
    """An image's name. The programs are built on this machine, so its C library must be no older."""
    system = platform.freedesktop_os_release()
    suite = system["VERSION_CODENAME"] if system["ID"] == "debian" else "stable"
    archive, name = ROOT / f"target/debian-{suite}.tar", f"jitllm-test-debian-{os.getpid()}"
    if not archive.exists():
        options = [
            f"--aptopt={line}"
            for line in run("apt-config", "dump", "Acquire").splitlines()
            if "::Check-" in line or "::Proxy" in line
        ]
        partial = archive.with_suffix(".partial.tar")
        run("mmdebstrap", "--variant=apt", f"--include={PACKAGES}", *options, suite, partial)
        partial.rename(archive)
    run("docker", "import", archive, name)
    yield name
    run("docker", "rmi", name, check=False)
