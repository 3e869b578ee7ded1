import json
import os
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import Chat, long_reply, run, succeeds, wait_for

NAME = f"jitllm-test-systemd-{os.getpid()}"
GATEWAY, PAGER = UNITS = ["jitllm-gateway.service", "jitllm-pager.service"]
SETTINGS = "/etc/jitllm/jitllm.env"


def inside(script, check=True):
    return run("docker", "exec", NAME, "bash", "-ec", script, check=check)


def show(unit, name):
    return inside(f"systemctl show --value --property {name} {unit}")


def chat(tokens):
    return Chat(["docker", "exec", NAME, "curl"], "127.0.0.1:4242", tokens)


def stats():
    return json.loads(inside("jitllm-cli stats -json"))


def configure(*lines):
    inside(
        f"printf '%s\\n' JITLLM_HOST_MEM=1G JITLLM_LOAD=tiny {' '.join(lines)} > {SETTINGS}; systemctl restart {GATEWAY}"
    )


@pytest.fixture(scope="module", autouse=True)
def machine(debian, package, models):
    # Not --privileged, with which systemd would manage this machine's devices. It mounts its own part of the cgroups.
    confinement = (
        "--cap-add SYS_ADMIN --cap-add NET_ADMIN --security-opt apparmor=unconfined --cgroupns private"
    )
    boot = "umount -R /sys/fs/cgroup; systemctl -q disable prometheus; exec /sbin/init"
    flags = f"--detach --name {NAME} --network none --env container=docker --tmpfs /run {confinement}"
    run("docker", "run", *flags.split(), debian, "sh", "-c", boot)
    try:
        wait_for(
            lambda: succeeds("docker", "exec", NAME, "systemctl", "is-active", "multi-user.target"),
            "the boot",
        )
        run("docker", "cp", package, f"{NAME}:/root/jitllm.deb")
        inside("dpkg --install /root/jitllm.deb")
        assert inside(f"systemctl is-active {GATEWAY} {PAGER}").split() == ["active"] * 2
        run("docker", "cp", models / "tiny.jlm", f"{NAME}:/var/lib/jitllm/models/")
        yield
    finally:
        print(inside("journalctl --no-pager --lines 100", check=False))
        run("docker", "rm", "--force", NAME, check=False)


@pytest.fixture(scope="module")
def reference(machine):
    configure()
    return long_reply(chat)


@pytest.mark.parametrize("unit", UNITS)
def test_a_unit_is_valid_and_confined(unit):
    assert inside(f"systemd-analyze verify --man=no {unit} 2>&1") == ""
    score = re.search(r"Overall exposure level for \S+ ([\d.]+)", inside(f"systemd-analyze security {unit}"))
    print(unit, score[1])
    assert float(score[1]) < 3
    assert "Seccomp:\t2" in inside(f"cat /proc/{show(unit, 'MainPID')}/status")
    assert inside(f"stat -c %U /proc/{show(unit, 'MainPID')}") == "jitllm"


def test_the_package_has_manuals_and_completions_and_private_settings():
    assert "max\\-queue" in inside("zcat /usr/share/man/man1/jitllmd-serve.1.gz")
    complete = "COMP_WORDS=(jitllm-cli pla); COMP_CWORD=1; $(complete -p jitllm-cli | grep -o ' _[^ ]*') jitllm-cli pla jitllm-cli"
    assert (
        inside(f". /usr/share/bash-completion/completions/jitllm-cli; {complete}; echo ${{COMPREPLY[@]}}")
        == "place"
    )
    inside(
        "test -s /usr/share/zsh/vendor-completions/_jitllmd; test -s /usr/share/fish/vendor_completions.d/jitllm.fish"
    )
    assert inside(f"stat -c %a {SETTINGS}") == "600"


def test_it_serves_on_the_software_vulkan_device():
    configure("JITLLM_DEVICES=vulkan:0", "JITLLM_REQUIRE_GPU=1")
    tokens, timing = chat(8).finish()
    assert (len(tokens), timing["device_blocks"], timing["host_blocks"]) == (8, 2, 0)


def test_a_restart_of_the_gateway_drains_and_leaves_the_weights(reference):
    configure()
    stream, before = chat(len(reference)), stats()
    # The restart waits for the reply, and a long reply waits for its reader.
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(stream.finish)
        inside(f"systemctl restart {GATEWAY}")
    tokens, timing = reply.result()
    assert (tokens, timing["worker_restarts"]) == (reference, 0)
    chat(1).finish()
    after = stats()
    assert after["pager"]["pid"] == before["pager"]["pid"]
    assert after["models"][0]["read_bytes"] == before["models"][0]["read_bytes"] > 0


@pytest.mark.parametrize("event", [f"systemctl restart {PAGER}", "kill -KILL {worker}", "kill -KILL {pager}"])
def test_a_stream_outlasts(reference, event):
    configure()
    now, gateway = stats(), show(GATEWAY, "MainPID")
    stream = chat(len(reference))
    inside(event.format(worker=now["models"][0]["worker_pid"], pager=now["pager"]["pid"]))
    tokens, timing = stream.finish()
    assert tokens == reference and timing["worker_restarts"] >= 1
    assert show(GATEWAY, "MainPID") == gateway


@pytest.mark.parametrize("unit", UNITS)
def test_the_watchdog_is_fed_until_a_process_freezes(unit):
    folder = f"/run/systemd/system/{unit}.d"
    quick = "[Service]\\nWatchdogSec=3s\\nWatchdogSignal=SIGKILL"
    inside(
        f"mkdir {folder}; printf '{quick}' > {folder}/quick.conf; systemctl daemon-reload; systemctl restart {unit}"
    )
    pid = show(unit, "MainPID")
    inside("sleep 5")
    assert show(unit, "MainPID") == pid
    inside(f"kill -STOP {pid}; rm -r {folder}; systemctl daemon-reload")
    wait_for(lambda: show(unit, "MainPID") != pid and show(unit, "ActiveState") == "active", "a restart")
    assert len(chat(4).finish()[0]) == 4


@pytest.mark.parametrize("event", [f"systemctl reload {GATEWAY}", "dpkg --install /root/jitllm.deb"])
def test_an_upgrade_replaces_the_server_beside_a_stream(reference, event):
    configure()
    before, gateway = stats(), show(GATEWAY, "MainPID")
    stream = chat(len(reference))
    inside(event)
    after = stats()
    tokens, timing = stream.finish()
    assert (tokens, timing["worker_restarts"]) == (reference, 0)
    assert after["models"][0]["worker_pid"] != before["models"][0]["worker_pid"]
    assert (after["pager"]["pid"], show(GATEWAY, "MainPID")) == (before["pager"]["pid"], gateway)


def test_the_watchdog_follows_an_upgrade():
    folder = f"/run/systemd/system/{GATEWAY}.d"
    inside(
        f"mkdir {folder}; printf '[Service]\\nWatchdogSec=3s' > {folder}/quick.conf; systemctl daemon-reload"
    )
    configure()
    pid = show(GATEWAY, "MainPID")
    successor = json.loads(inside("jitllm-cli upgrade -json"))["pid"]
    inside("sleep 5")
    assert show(GATEWAY, "MainPID") == pid
    inside(f"kill -STOP {successor}; rm -r {folder}; systemctl daemon-reload")
    wait_for(
        lambda: show(GATEWAY, "MainPID") != pid and show(GATEWAY, "ActiveState") == "active", "a restart"
    )


def test_the_package_restarts_a_server_that_cannot_be_upgraded():
    config = "/etc/jitllm/jitllm.toml"
    inside(f"touch {config}")
    configure(f"JITLLM_CONFIG={config}")
    pid = show(GATEWAY, "MainPID")
    inside(f"echo 'addr = \"127.0.0.1:4243\"' > {config}; ! systemctl reload {GATEWAY}")
    assert show(GATEWAY, "MainPID") == pid
    inside("dpkg --install /root/jitllm.deb; jitllm-cli health -addr 127.0.0.1:4243")


def test_the_socket_unit_starts_the_gateway():
    configure()
    inside(f"systemctl stop {GATEWAY}; systemctl start jitllm-gateway.socket")
    assert len(chat(4).finish()[0]) == 4
    inside(f"systemctl reload {GATEWAY}")
    assert len(chat(4).finish()[0]) == 4
    inside(f"systemctl stop jitllm-gateway.socket {GATEWAY}")


def test_a_reload_an_upgrade_and_a_purge_lose_nothing():
    configure()
    inside(f"systemctl reload {GATEWAY}; dpkg --install /root/jitllm.deb")
    assert [model["id"] for model in stats()["models"]] == ["tiny"]
    inside("dpkg --purge jitllm; test -s /var/lib/jitllm/models/tiny.jlm")
    assert "active" not in inside(f"systemctl is-active {GATEWAY} {PAGER}", check=False).split()
