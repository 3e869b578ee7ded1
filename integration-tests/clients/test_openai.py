import json
import os
from typing import Literal

import openai
import pydantic
import pytest

HELLO = [{"role": "user", "content": "Hello"}]


def connect(name="URL", **options):
    """It checks every reply against the package's own types."""
    options = {"max_retries": 0, "_strict_response_validation": True, **options}
    return openai.OpenAI(base_url=os.environ[name] + "/v1", api_key="unused", **options)


client = connect()


class Trip(pydantic.BaseModel):
    city: Literal["Oslo", "Lima"]
    nights: int = pydantic.Field(ge=1, le=9)


def test_a_chat_stream_adds_up_to_the_whole_reply():
    options = {
        "model": "tiny",
        "messages": HELLO,
        "max_completion_tokens": 20,
        "n": 2,
        "seed": 1,
        "logprobs": True,
        "top_logprobs": 2,
    }
    whole = client.chat.completions.create(**options)
    with client.chat.completions.stream(**options, stream_options={"include_usage": True}) as stream:
        stream.until_done()
        joined = stream.current_completion_snapshot
    for found, expected in zip(joined.choices, whole.choices, strict=True):
        assert (found.message.content, found.logprobs) == (expected.message.content, expected.logprobs)
    assert joined.usage.completion_tokens == 40


def test_completions_and_models():
    reply = client.completions.create(model="tiny", prompt=["One", "The"], max_tokens=3, echo=True)
    assert [choice.text[:3] for choice in reply.choices] == ["One", "The"]
    assert [model.id for model in client.models.list()] == [client.models.retrieve("tiny").id]


def test_replies_parse_into_models():
    reply = client.chat.completions.parse(model="tiny", messages=HELLO, response_format=Trip)
    assert isinstance(reply.choices[0].message.parsed, Trip)
    assert isinstance(
        client.responses.parse(model="tiny", input="Hello", text_format=Trip).output_parsed, Trip
    )


def test_a_chat_tool_round_trip():
    options = {"model": "tiny", "tools": [openai.pydantic_function_tool(Trip)], "parallel_tool_calls": False}
    with client.chat.completions.stream(**options, messages=HELLO, tool_choice="required") as stream:
        first = stream.get_final_completion().choices[0]
    (call,) = first.message.tool_calls
    assert first.finish_reason == "tool_calls" and isinstance(call.function.parsed_arguments, Trip)
    messages = [*HELLO, first.message, {"role": "tool", "tool_call_id": call.id, "content": "booked"}]
    second = client.chat.completions.create(
        **options, messages=messages, max_tokens=4, extra_body={"return_token_ids": True}
    )
    body = {"model": "tiny", "tokens": second.choices[0].prompt_token_ids}
    prompt = client.post(os.environ["URL"] + "/detokenize", body=body, cast_to=object)["prompt"]
    assert json.dumps(json.loads(call.function.arguments)) in prompt and "booked" in prompt


def test_a_responses_tool_round_trip(weather):
    tools = [
        {"type": "function", "name": "weather", "parameters": weather, "strict": True},
        {"type": "web_search"},
    ]
    options = {"model": "tiny", "tools": tools, "instructions": "Be brief.", "store": False}
    with client.responses.stream(
        **options, input=HELLO, tool_choice={"type": "function", "name": "weather"}
    ) as stream:
        events, first = list(stream), stream.get_final_response()
    (call,) = first.output
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (
        "".join(event.delta for event in events if event.type.endswith("arguments.delta")) == call.arguments
    )
    assert (
        json.loads(call.arguments)["city"] in ["Oslo", "Lima"] and "web_search" in first.jitllm["warnings"][0]
    )
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "sunny"}
    second = client.responses.create(**options, input=[*HELLO, call, result], max_output_tokens=5)
    assert second.output_text and second.incomplete_details.reason == "max_output_tokens"
    assert (
        second.usage.input_tokens
        > second.usage.input_tokens_details.cached_tokens
        >= first.usage.input_tokens
    )


@pytest.mark.parametrize(("server", "kind"), [("URL", "output_text"), ("THINKING_URL", "reasoning_text")])
def test_a_responses_stream_adds_up(server, kind):
    with connect(server).responses.stream(model="tiny", input="Hello", max_output_tokens=9) as stream:
        events = list(stream)
    text = "".join(event.delta for event in events if event.type == f"response.{kind}.delta")
    assert text and events[-1].response.output[0].content[0].text == text


def test_errors_are_typed():
    with pytest.raises(openai.NotFoundError, match="tiny"):
        client.chat.completions.create(model="other", messages=HELLO)
    with pytest.raises(openai.BadRequestError) as caught:
        client.completions.create(model="tiny", prompt=[300] * 2000, stream=True)
    assert caught.value.code == "context_length_exceeded" and caught.value.request_id
    with pytest.raises(openai.BadRequestError) as caught:
        client.responses.create(model="tiny", input="Hello", previous_response_id="resp_1")
    assert caught.value.param == "previous_response_id"


def test_a_429_is_retried(full_queue):
    hook, statuses = full_queue
    narrow = connect("NARROW_URL", http_client=openai.DefaultHttpxClient(event_hooks={"response": [hook]}))
    with pytest.raises(openai.RateLimitError, match="-max-queue"):
        narrow.chat.completions.create(model="tiny", messages=HELLO, max_tokens=1)
    narrow.with_options(max_retries=3).chat.completions.create(model="tiny", messages=HELLO, max_tokens=1)
    assert statuses[:2] == [429, 429] and statuses[-1] == 200
