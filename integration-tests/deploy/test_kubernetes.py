import json
import os
import re
import subprocess

import kubernetes_validate
import yaml
from helpers import ROOT, run

FOLDER = ROOT / "deploy/kubernetes"
OBJECTS = list(yaml.safe_load_all((FOLDER / "jitllm.yml").read_text()))
ROUTER = yaml.safe_load((FOLDER / "inference-pool.values.yml").read_text())["router"]
POD = OBJECTS[0]["spec"]["template"]
[CONTAINER] = POD["spec"]["containers"]
[MAPPING] = [
    engine
    for plugin in ROUTER["epp"]["pluginsConfig"]["plugins"]
    for engine in plugin.get("parameters", {}).get("engineConfigs", [])
]


def test_the_manifests_follow_the_api_schemas():
    for manifest in OBJECTS:
        kubernetes_validate.validate(manifest, "1.34", strict=True)


def test_the_pool_finds_the_pods():
    labels = POD["metadata"]["labels"]
    assert ROUTER["modelServers"]["matchLabels"].items() <= labels.items()
    assert ROUTER["modelServers"]["targetPorts"][0]["number"] == CONTAINER["ports"][0]["containerPort"]
    assert labels["llm-d.ai/engine-type"] == MAPPING["name"]


def test_probes_and_mapped_metrics_answer_without_a_key_before_any_request(models, tmp_path):
    flags = ["-addr", "127.0.0.1:0", "-load", models / "tiny.jlm", "-state", tmp_path, "-devices", "cpu"]
    environment = {**os.environ, "JITLLM_API_KEY": "a-key"}
    with subprocess.Popen(
        [ROOT / "target/debug/jitllmd", "serve", *flags], stderr=subprocess.PIPE, text=True, env=environment
    ) as server:
        try:
            url = next(line.split()[-1] for line in server.stderr if "listening on" in line)
            paths = [
                CONTAINER[f"{kind}Probe"]["httpGet"]["path"] for kind in ["startup", "readiness", "liveness"]
            ]
            *_, metrics = [run("curl", "-sf", "--noproxy", "*", url + path) for path in [*paths, "/metrics"]]
        finally:
            server.terminate()
    for field in ["queuedRequestsSpec", "runningRequestsSpec", "kvUsageSpec"]:
        samples = re.findall(rf"^{MAPPING[field]}{{.*}} (.*)$", metrics, re.MULTILINE)
        assert [json.loads(value) for value in samples] == [0], field
