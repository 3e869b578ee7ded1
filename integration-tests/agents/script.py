"""A proxy that gives a model with random weights the skill to follow a script.

It adds to each request the schema that leaves the model only the next step. The prompt is what the
agent sent, and the reply is passed on as the server wrote it.
"""

import contextlib
import http.client
import http.server
import json
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

Json = dict[str, Any]
# The tiny vocabulary's token for `<`, with which a call would start.
OPENS_CALL = "63"


@dataclass
class Call:
    name: str
    arguments: Json


@dataclass
class Exchange:
    request: Json
    is_compaction: bool
    status: int = 0
    reply: str = ""

    @property
    def has_overflowed(self) -> bool:
        return "context_length_exceeded" in self.reply

    @property
    def usage(self) -> Json:
        events = [json.loads(line[6:]) for line in self.reply.splitlines() if line.startswith("data: ")]
        found: list[Json] = [event.get("response", event).get("usage") for event in events]
        return [usage for usage in found if usage][-1]

    @property
    def cached_share(self) -> float:
        usage = self.usage
        if "cache_read_input_tokens" in usage:
            return float(
                1 - usage["input_tokens"] / (usage["input_tokens"] + usage["cache_read_input_tokens"])
            )
        return float(usage["input_tokens_details"]["cached_tokens"] / usage["input_tokens"])


def force(body: Json, step: Call | str) -> None:
    is_anthropic = "messages" in body
    if isinstance(step, Call):
        for tool in body["tools"]:
            if tool.get("name") == step.name:
                tool["input_schema" if is_anthropic else "parameters"]["const"] = step.arguments
            for inner in tool.get("tools", []):
                if inner["name"] == step.name:
                    inner["parameters"]["const"] = step.arguments
        body["tool_choice"] = {"type": "tool" if is_anthropic else "function", "name": step.name}
    else:
        holder = body.setdefault("output_config" if is_anthropic else "text", {})
        holder["format"] = {"type": "json_schema", "schema": {"const": step}}
        body["logit_bias"] = {OPENS_CALL: -100}


@dataclass
class Script:
    server: str
    steps: list[Call | str]
    is_compaction: Callable[[Json], bool]
    exchanges: list[Exchange] = field(default_factory=list)

    def relay(self, client: http.server.BaseHTTPRequestHandler) -> None:
        data = client.rfile.read(int(client.headers.get("content-length", 0)))
        exchange = None
        if client.path.split("?")[0] in ("/v1/messages", "/v1/responses"):
            body = json.loads(data)
            exchange = Exchange(json.loads(data), self.is_compaction(body))
            force(
                body, "<summary>Some steps are done.</summary>" if exchange.is_compaction else self.steps[0]
            )
            data = json.dumps(body).encode()
        connection = http.client.HTTPConnection(self.server.removeprefix("http://"))
        headers = {name: value for name, value in client.headers.items() if name.lower() != "content-length"}
        connection.request(client.command, client.path, data, headers)
        reply = connection.getresponse()
        text = reply.read()
        if exchange:
            exchange.status = reply.status
            exchange.reply = text.decode()
            self.exchanges.append(exchange)
            if reply.status == 200 and not exchange.is_compaction and not exchange.has_overflowed:
                self.steps.pop(0)
        client.send_response(reply.status)
        client.send_header("content-type", reply.headers.get("content-type", ""))
        client.send_header("content-length", str(len(text)))
        client.end_headers()
        client.wfile.write(text)

    @contextlib.contextmanager
    def listening(self) -> Iterator[str]:
        relay = self.relay

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_POST(self) -> None:
                relay(self)

            do_GET = do_HEAD = do_POST

        with http.server.HTTPServer(("127.0.0.1", 0), Handler) as proxy:
            threading.Thread(target=proxy.serve_forever, daemon=True).start()
            try:
                yield f"http://127.0.0.1:{proxy.server_port}"
            finally:
                proxy.shutdown()
