"""`clients.rs` starts three servers of a tiny model, and names them in the environment."""

import http.client
import json
import os

import pytest


@pytest.fixture
def weather():
    """A schema that even random weights finish."""
    return {
        "type": "object",
        "properties": {
            "city": {"enum": ["Oslo", "Lima"]},
            "days": {"type": "integer", "minimum": 1, "maximum": 9},
        },
        "required": ["city", "days"],
        "additionalProperties": False,
    }


@pytest.fixture
def full_queue():
    """Fills the narrow server's queue. Gives a hook that empties it at the second reply, and the statuses."""
    connection = http.client.HTTPConnection(os.environ["NARROW_URL"].removeprefix("http://"))
    body = {"model": "tiny", "prompt": "One", "max_tokens": 100_000, "ignore_eos": True, "stream": True}
    connection.request("POST", "/v1/completions", json.dumps(body))
    stream, statuses = connection.getresponse(), []

    def hook(response):
        statuses.append(response.status_code)
        if len(statuses) == 2:
            stream.close()
            connection.close()

    yield hook, statuses
    connection.close()
