import os
from typing import Literal

import anthropic
import pydantic
import pytest

HELLO = [{"role": "user", "content": "Hello"}]
GREEDY = {"model": "tiny", "max_tokens": 12, "extra_body": {"temperature": 0}}


def connect(name="URL", **options):
    """It checks every reply against the package's own types."""
    options = {"max_retries": 0, "_strict_response_validation": True, **options}
    return anthropic.Anthropic(base_url=os.environ[name], api_key="unused", **options)


client = connect()


@pytest.mark.parametrize(("server", "kind"), [("URL", "text"), ("THINKING_URL", "thinking")])
def test_a_stream_adds_up_to_the_whole_reply(server, kind):
    whole = connect(server).messages.create(**GREEDY, messages=HELLO)
    with connect(server).messages.stream(**GREEDY, messages=HELLO) as stream:
        joined = stream.get_final_message()
    assert getattr(joined.content[0], kind) == getattr(whole.content[0], kind) != ""
    assert (joined.stop_reason, joined.usage.output_tokens) == ("max_tokens", 12)


def test_usage_counts_the_cache_which_a_billing_header_does_not_break():
    def system(stamp):
        rules = {"type": "text", "text": "Tell a story. " * 9, "cache_control": {"type": "ephemeral"}}
        return [{"type": "text", "text": f"x-anthropic-billing-header: cch={stamp};"}, rules]

    count = client.messages.count_tokens(model="tiny", system=system(0), messages=HELLO).input_tokens
    client.messages.create(**GREEDY, system=system(1), messages=HELLO)
    usage = client.messages.create(**GREEDY, system=system(22), messages=HELLO).usage
    assert (usage.input_tokens, usage.cache_read_input_tokens) == (1, count - 1)


def test_a_stop_sequence_is_named_and_a_prefill_is_continued():
    text = client.messages.create(**GREEDY, messages=HELLO).content[0].text
    stopped = client.messages.create(**GREEDY, messages=HELLO, stop_sequences=["~~", text[5:14]])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == (
        text[:5],
        "stop_sequence",
        text[5:14],
    )
    counts = [
        client.messages.count_tokens(model="tiny", messages=messages).input_tokens
        for messages in [HELLO, [*HELLO, {"role": "assistant", "content": " the"}]]
    ]
    assert counts[1] == counts[0] + 1


def test_a_tool_round_trip(weather):
    tools = [
        {"name": "weather", "input_schema": weather},
        {"type": "web_search_20250305", "name": "web_search"},
    ]
    choice = {"type": "any", "disable_parallel_tool_use": True}
    with client.messages.stream(
        model="tiny", max_tokens=300, tools=tools, tool_choice=choice, messages=HELLO
    ) as stream:
        first = stream.get_final_message()
    (use,) = first.content
    assert (first.stop_reason, use.name) == ("tool_use", "weather") and use.input["city"] in ["Oslo", "Lima"]

    def answer(result):
        block = {"type": "tool_result", "tool_use_id": use.id, "content": [{"type": "text", "text": result}]}
        messages = [
            *HELLO,
            {"role": "assistant", "content": first.content},
            {"role": "user", "content": [block]},
        ]
        reply = client.messages.create(**GREEDY, tools=tools, messages=messages)
        assert "web_search" in reply.jitllm["warnings"][0]
        return reply.usage.input_tokens + reply.usage.cache_read_input_tokens

    assert answer("big big") == answer("big") + 1


def test_a_reply_parses_into_a_model():
    class Verdict(pydantic.BaseModel):
        answer: Literal["yes", "no"]

    assert isinstance(
        client.messages.parse(
            model="tiny", max_tokens=200, messages=HELLO, output_format=Verdict
        ).parsed_output,
        Verdict,
    )


def test_errors_are_typed():
    with pytest.raises(anthropic.NotFoundError) as caught:
        client.messages.create(model="other", max_tokens=1, messages=HELLO)
    assert caught.value.body["type"] == "error" and caught.value.body["error"]["type"] == "not_found_error"
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        client.messages.create(**GREEDY, messages=[{"role": "user", "content": "big " * 2000}], stream=True)
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
    with pytest.raises(anthropic.BadRequestError, match="image"):
        client.messages.create(**GREEDY, messages=[{"role": "user", "content": [image]}])
    assert [model.id for model in client.models.list()] == ["tiny"]


def test_a_429_is_retried(full_queue):
    hook, statuses = full_queue
    narrow = connect("NARROW_URL", http_client=anthropic.DefaultHttpxClient(event_hooks={"response": [hook]}))
    with pytest.raises(anthropic.RateLimitError, match="-max-queue"):
        narrow.messages.create(**GREEDY, messages=HELLO)
    narrow.with_options(max_retries=3).messages.create(**GREEDY, messages=HELLO)
    assert statuses[:2] == [429, 429] and statuses[-1] == 200
