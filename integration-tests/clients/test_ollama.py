"""Ollama's own client, and LangChain's on top of it."""

import math
import os
from typing import Literal

import ollama
import pytest
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_ollama import ChatOllama, OllamaEmbeddings
from pydantic import BaseModel

URL = os.environ["URL"]
HELLO = [{"role": "user", "content": "Hello"}]
GREEDY = {"temperature": 0, "num_predict": 9}
# This API cannot force a call, so that server has a model which writes nothing else.
CALLING_URL = os.environ["CALLING_URL"]
client = ollama.Client(URL)


class Weather(BaseModel, extra="forbid"):
    """Gets the weather."""

    city: Literal["Oslo", "Lima"]
    days: Literal[1, 2]


def test_models_are_listed_shown_loaded_and_unloaded():
    tiny = next(model for model in client.list().models if model.model == "tiny:latest")
    assert tiny.size > 0 and tiny.details.family == "llama" and tiny.details.quantization_level == "F32"
    shown = client.show("tiny:latest")
    assert shown.capabilities == ["completion", "tools"]
    assert shown.modelinfo["llama.context_length"] == 1024
    assert client.show("vectors").capabilities == ["embedding"]
    assert "thinking" in ollama.Client(os.environ["THINKING_URL"]).show("tiny").capabilities

    def loaded():
        return [model.context_length for model in client.ps().models if model.model == "tiny:latest"]

    assert client.generate("tiny").done_reason == "load" and loaded() == [1024]
    assert client.chat("tiny", keep_alive=0).done_reason == "unload" and loaded() == []


def test_a_chat_is_the_same_whole_or_streamed():
    whole = client.chat("tiny:latest", HELLO, options=GREEDY, logprobs=True, top_logprobs=2)
    parts = list(client.chat("tiny", HELLO, options=GREEDY, stream=True))
    assert "".join(part.message.content for part in parts) == whole.message.content != ""
    assert [part.done for part in parts] == [False] * 9 + [True]
    assert (whole.model, whole.done_reason, whole.eval_count) == ("tiny:latest", "length", 9)
    assert whole.total_duration >= whole.load_duration + whole.prompt_eval_duration + whole.eval_duration
    assert min(whole.prompt_eval_count, whole.prompt_eval_duration, whole.eval_duration) > 0
    assert [len(token.top_logprobs) for token in whole.logprobs] == [2] * 9


def test_generate_goes_on_from_its_context():
    first = client.generate("tiny", "Hello", options=GREEDY)
    assert first.response == client.chat("tiny", HELLO, options=GREEDY).message.content
    second = client.generate("tiny", "More", context=first.context, options=GREEDY)
    assert second.context[: len(first.context)] == first.context
    assert client.generate("tiny", "Hello", raw=True, options=GREEDY).prompt_eval_count < 8


def test_a_format_is_filled():
    reply = client.chat("tiny", HELLO, format=Weather.model_json_schema())
    assert Weather.model_validate_json(reply.message.content) and reply.done_reason == "stop"


def test_think_is_kept_apart_and_can_be_turned_off():
    thinker = ollama.Client(os.environ["THINKING_URL"])
    thought = thinker.chat("tiny", HELLO, think=True, options=GREEDY).message
    assert thought.thinking and not thought.content
    answer = thinker.chat("tiny", HELLO, think=False, options={**GREEDY, "num_predict": 20}).message
    assert answer.content and not answer.thinking


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_is_called_and_its_result_is_read(stream):
    def weather(city: str, days: int) -> str:
        """Gets the weather."""
        return f"{days} days of rain in {city}"

    reply = ollama.Client(CALLING_URL).chat("tiny", HELLO, tools=[weather], stream=stream)
    messages = [part.message for part in reply] if stream else [reply.message]
    [message] = [message for message in messages if message.tool_calls]
    [call] = message.tool_calls
    assert (call.function.name, call.function.arguments) == ("weather", {"city": "Oslo", "days": 2})

    def prompt_tokens(result):
        history = [*HELLO, message, {"role": "tool", "tool_name": "weather", "content": result}]
        return client.chat("tiny", history, tools=[weather], options=GREEDY).prompt_eval_count

    assert prompt_tokens(weather(**call.function.arguments)) > prompt_tokens("")


def test_texts_are_embedded_and_cut_unless_that_is_refused():
    reply = client.embed("vectors", ["the tide", "boats " * 500], dimensions=8)
    assert [round(math.hypot(*vector), 5) for vector in reply.embeddings] == [1, 1]
    assert len(reply.embeddings[0]) == 8 and reply.prompt_eval_count > 100
    assert (
        client.embeddings("vectors", "the tide").embedding
        == client.embed("vectors", "the tide").embeddings[0]
    )
    with pytest.raises(ollama.ResponseError, match=r"input\[1\]"):
        client.embed("vectors", ["the tide", "boats " * 500], truncate=False)


def test_errors_have_ollamas_shape():
    with pytest.raises(ollama.ResponseError, match="^there is no model `nope`") as raised:
        client.chat("nope", HELLO)
    assert raised.value.status_code == 404
    with pytest.raises(ollama.ResponseError, match="^jitllm does not offer .* `jitllm pull"):
        client.pull("nope")
    with pytest.raises(ollama.ResponseError, match="options.mirostat"):
        client.chat("tiny", HELLO, options={"mirostat": 2})


def test_langchain_chats_streams_calls_fills_and_embeds():
    model = ChatOllama(model="tiny", base_url=URL, validate_model_on_init=True, **GREEDY)
    reply = model.invoke("Hello")
    assert reply.content == "".join(part.content for part in model.stream("Hello")) != ""
    assert reply.usage_metadata["output_tokens"] == 9

    filled = ChatOllama(model="tiny", base_url=URL).with_structured_output(Weather).invoke("Hello")
    assert isinstance(filled, Weather)

    called = ChatOllama(model="tiny", base_url=CALLING_URL).bind_tools([Weather]).invoke("Hello")
    [call] = called.tool_calls
    assert call["args"] == {"city": "Oslo", "days": 2}
    history = [HumanMessage("Hello"), called, ToolMessage("rain", tool_call_id=call["id"])]
    assert model.bind_tools([Weather]).invoke(history).content

    embeddings = OllamaEmbeddings(model="vectors", base_url=URL)
    assert embeddings.embed_documents(["the tide", "boats"])[1] == embeddings.embed_query("boats")
