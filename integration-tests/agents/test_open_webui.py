"""Open WebUI, as released, is driven through the routes that its own page calls."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import requests

URL = os.environ["URL"]
SETTINGS = {
    "openai": {
        "ENABLE_OLLAMA_API": "false",
        "OPENAI_API_BASE_URL": f"{URL}/v1",
        "OPENAI_API_KEY": "unused",
        "RAG_OPENAI_API_BASE_URL": f"{URL}/v1",
    },
    "ollama": {"ENABLE_OPENAI_API": "false", "OLLAMA_BASE_URL": URL},
}


class WebUi:
    def __init__(self, mode, url):
        self.mode = mode
        self.url = url
        self.tag = ":latest" if mode == "ollama" else ""
        self.session = requests.Session()

    def call(self, path, body=None):
        reply = self.session.request(
            "GET" if body is None else "POST", self.url + path, json=body, timeout=120
        )
        assert reply.ok, reply.text
        return reply

    def sign_in(self, process):
        for _ in range(600):
            assert process.poll() is None
            try:
                token = self.call("/api/v1/auths/signin", {"email": "", "password": ""}).json()["token"]
                self.session.headers["authorization"] = f"Bearer {token}"
                return
            except requests.ConnectionError:
                time.sleep(0.5)
        pytest.fail("Open WebUI did not start")


@pytest.fixture(scope="module", params=SETTINGS)
def webui(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    variables = {
        **SETTINGS[request.param],
        "RAG_EMBEDDING_ENGINE": request.param,
        "RAG_EMBEDDING_MODEL": "vectors",
        "CHUNK_SIZE": "40",
        "CHUNK_OVERLAP": "0",
        "DATA_DIR": str(folder),
        "OFFLINE_MODE": "true",
        "WEBUI_AUTH": "false",
    }
    command = [
        Path(sys.executable).with_name("open-webui"),
        "serve",
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
    ]
    with subprocess.Popen(command, cwd=folder, env={**os.environ, **variables}) as process:
        try:
            webui = WebUi(request.param, f"http://127.0.0.1:{port}")
            webui.sign_in(process)
            yield webui
        finally:
            process.kill()


def test_it_lists_the_models(webui):
    names = {model["id"] for model in webui.call("/api/models").json()["data"]}
    assert {f"tiny{webui.tag}", f"vectors{webui.tag}"} <= names


def test_it_chats(webui):
    messages = [{"role": "user", "content": "Hello"}]
    body = {"model": f"tiny{webui.tag}", "messages": messages, "params": {"max_tokens": 9, "temperature": 0}}
    whole = webui.call("/api/chat/completions", {**body, "stream": False}).json()
    direct = {"model": "tiny", "messages": messages, "max_tokens": 9, "temperature": 0}
    expected = requests.post(f"{URL}/v1/chat/completions", json=direct, timeout=60).json()
    assert whole["choices"][0]["message"]["content"] == expected["choices"][0]["message"]["content"]
    assert webui.call("/api/chat/completions", {**body, "stream": True}).text.count('"content"') >= 9


def test_it_makes_a_title(webui):
    body = {"model": f"tiny{webui.tag}", "messages": [{"role": "user", "content": "Hello"}]}
    assert webui.call("/api/v1/tasks/title/completions", body).json()["choices"][0]["message"]["content"]


def test_it_embeds_a_document_and_finds_a_passage(webui):
    passages = ["the tide comes in at noon", "a cat sleeps in the garden", "boats leave the harbour"]
    document = {"name": "notes", "content": "\n\n".join(passages)}
    collection = webui.call("/api/v1/retrieval/process/text", document).json()["collection_name"]
    query = {"collection_name": collection, "query": passages[1], "k": 1}
    assert webui.call("/api/v1/retrieval/query/doc", query).json()["documents"] == [[passages[1]]]
