#!/usr/bin/env python3
"""Record how transformers renders each family's published chat template.

The templates belong to the models' makers, and are read from the copies in llama.cpp's source. So
neither they nor the references are kept in this repository. Needs the Python package transformers.

    scripts/make-template-references.py LLAMA_CPP_SOURCE > /tmp/templates.json
    TEMPLATE_REFERENCES=/tmp/templates.json cargo test -p jitllm-text --test published
"""

import argparse
import json
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from transformers.utils.chat_template_utils import render_jinja_template

Message = dict[str, Any]

# What a control token looks like in any of the families.
CONTROL = re.compile(
    r'<\|[\w"]+\|?>|<\w+\|>|<｜[\w▁]+｜>|</?(?:think|tool_call|arg_key|arg_value|minimax:tool_call)>'
    r"|\[/?[A-Z_]{4,}\]|\[gMASK\]|<sop>|\]~!b\[|\]~b\]|\[e~\["
)


def reasoning_as_part(message: Message) -> None:
    message["content"] = [
        {"type": "thinking", "thinking": message["reasoning_content"]},
        {"type": "text", "text": message["content"]},
    ]


@dataclass
class Family:
    template: str
    end_tokens: list[str]
    # Moves a reply's reasoning to where the template reads it, if transformers does not.
    place_reasoning: Callable[[Message], None] | None = None
    # Where these are false, the server writes that part itself, and transformers is no reference.
    writes_tools: bool = True
    writes_calls: bool = True
    # The variable that switches reasoning on.
    switch: str = "enable_thinking"


FAMILIES = [
    Family("Qwen3.5-4B", ["<|im_end|>"]),
    Family("Qwen-Qwen3-0.6B", ["<|im_end|>"]),
    Family("Qwen3-Coder", ["<|im_end|>"]),
    Family("google-gemma-4-31B-it", ["<turn|>", "<|tool_response>"]),
    Family("openai-gpt-oss-120b", ["<|return|>", "<|call|>"]),
    Family("GLM-4.6", ["<|user|>", "<|observation|>"]),
    Family("GLM-4.7-Flash", ["<|user|>", "<|observation|>"]),
    Family("deepseek-ai-DeepSeek-V3.1", ["<｜end▁of▁sentence｜>"], writes_tools=False),
    Family("MiniMax-M2", ["[e~["]),
    Family("mistralai-Ministral-3-14B-Reasoning-2512", ["</s>"], reasoning_as_part),
    Family("unsloth-mistral-Devstral-Small-2507", ["</s>"]),
    Family("LFM2-8B-A1B", ["<|im_end|>"], writes_calls=False),
    Family("LFM2.5-Instruct", ["<|im_end|>"], writes_calls=False),
    Family("LFM2.5-8B-A1B", ["<|im_end|>"]),
    Family("ibm-granite-granite-4.0", ["<|end_of_text|>"]),
    Family("ibm-granite-granite-4.1", ["<|end_of_text|>"]),
    Family("ibm-granite-granite-3.3-2B-Instruct", ["<|end_of_text|>"], writes_calls=False, switch="thinking"),
]

PROPERTIES = {
    "city": {"type": "string", "description": 'Its name, as in "Málaga"'},
    "days": {"type": "array", "items": {"type": "integer"}},
    "exact": {"type": "boolean", "default": False},
    "limits": {"type": "object", "properties": {"rain": {"type": "number", "default": 1e-7}}},
    "note": {"type": ["string", "null"]},
    "unit": {"type": "string", "enum": ["C", "F"]},
}
# Schemas as Pydantic writes them, and keys that are also the names of a dictionary's methods.
AWKWARD_PROPERTIES = {
    "items": {"type": "array"},
    "description": {"anyOf": [{"type": "string"}, {"type": "null"}], "default": None},
    "values": {"type": "array", "items": {"$ref": "#/$defs/value"}},
    "when": {"oneOf": [{"type": "string", "description": "A date"}, {"type": "integer"}]},
    "Extra": {"type": "object", "additionalProperties": True},
    "rows": {"type": "array", "items": {"type": "object", "properties": PROPERTIES, "required": ["city"]}},
}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "weather",
            "description": "Looks it up",
            "parameters": {"type": "object", "properties": PROPERTIES, "required": ["city"]},
        },
    },
    {
        "type": "function",
        "function": {
            "name": "store",
            "description": "Keeps it",
            "parameters": {"type": "object", "properties": AWKWARD_PROPERTIES},
        },
    },
    {"type": "function", "function": {"name": "time", "description": "Tells it"}},
]
ARGUMENTS = {"city": 'São "Paulo" <1>', "days": [1, 2], "exact": True, "limits": {"rain": 1e-7}}

SYSTEM: Message = {"role": "system", "content": "Be brief."}
QUESTION: Message = {"role": "user", "content": "Will it rain?"}
ANSWER: Message = {"role": "assistant", "content": "No.", "reasoning_content": "It is dry."}
CALL: Message = {
    "role": "assistant",
    "content": "",
    "reasoning_content": "I must look.",
    "tool_calls": [
        {"id": "call00001", "type": "function", "function": {"name": "weather", "arguments": ARGUMENTS}}
    ],
}
RESULT: Message = {"role": "tool", "content": '{"rain": 0}', "tool_call_id": "call00001"}


def render(family: Family, source: str, messages: list[Message], tools: bool, **variables: Any) -> str:
    messages = [dict(message) for message in messages]
    for message in messages:
        if family.place_reasoning and "reasoning_content" in message:
            family.place_reasoning(message)
    variables.setdefault("add_generation_prompt", True)
    if "enable_thinking" in variables:
        variables[family.switch] = variables["enable_thinking"]
    texts, _ = render_jinja_template(
        [messages],
        tools=TOOLS if tools else None,
        chat_template=source,
        bos_token="<s>",
        eos_token="</s>",
        **variables,
    )
    return str(texts[0])


def prompts(family: Family, source: str) -> list[dict[str, Any]]:
    chats = [([QUESTION], False), ([SYSTEM, QUESTION, ANSWER, QUESTION], False)]
    if family.writes_tools:
        chats += [([QUESTION], True), ([SYSTEM, QUESTION], True)]
    if family.writes_calls:
        step = [SYSTEM, QUESTION, CALL, RESULT]
        for messages in [step, [*step, CALL, RESULT], [*step, ANSWER, QUESTION]]:
            chats.append((messages, family.writes_tools))
    switches: list[dict[str, Any]] = [
        {},
        {"enable_thinking": False},
        {"enable_thinking": True, "reasoning_effort": "high"},
    ]
    return [
        {
            "messages": messages,
            "tools": TOOLS if tools else [],
            "variables": variables,
            "text": render(family, source, messages, tools, **variables),
        }
        for messages, tools in chats
        for variables in switches
    ]


def written_call(family: Family, source: str) -> dict[str, Any]:
    """The reply that makes CALL, as the template writes it after its own generation prompt."""
    # DeepSeek calls tools only without reasoning.
    variables = {"enable_thinking": family.writes_tools}
    prompt = render(family, source, [QUESTION], True, **variables)
    whole = render(family, source, [QUESTION, CALL], True, add_generation_prompt=False, **variables)
    if not whole.startswith(prompt):
        sys.exit(f"{family.template} does not continue its own prompt")
    reply = whole.removeprefix(prompt)
    for token in family.end_tokens:
        reply = reply.partition(token)[0]
    return {"messages": [QUESTION], "tools": TOOLS, "variables": variables, "text": reply, "turn": CALL}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("llama_cpp_source", type=Path)
    folder = parser.parse_args().llama_cpp_source / "models" / "templates"
    references = []
    for family in FAMILIES:
        source = (folder / f"{family.template}.jinja").read_text()
        references.append(
            {
                "name": family.template,
                "source": source,
                "controls": sorted(set(CONTROL.findall(source))),
                "prompts": prompts(family, source),
                "replies": [written_call(family, source)] if family.writes_calls else [],
            }
        )
    today = datetime.now().astimezone().strftime("%Y-%m-%d")
    json.dump({"date": today, "templates": references}, sys.stdout)


if __name__ == "__main__":
    main()
