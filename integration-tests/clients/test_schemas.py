"""200 sampled replies. Every value is bounded, so that even random weights come to an end."""

import json
import os

import jsonschema
import openai
import pytest


def record(optional=(), **properties):
    required = [name for name in properties if name not in optional]
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def array(items, least=0, most=3):
    return {"type": "array", "items": items, "minItems": least, "maxItems": most}


WORD = {"type": "string", "minLength": 1, "maxLength": 12}
COUNT = {"type": "integer", "minimum": -20, "exclusiveMaximum": 500}
SCHEMAS = [
    record(name=WORD, age=COUNT, ok={"type": "boolean"}),
    record(["b", "c"], a={"const": 'é\n"x"'}, b={"enum": [1, None, "日本", [2]]}, c={"type": "null"}),
    array(record(id=COUNT, tags=array(WORD)), least=1),
    record(day={"type": "string", "format": "date"}, id={"type": "string", "format": "uuid"}),
    record(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}, step={**COUNT, "multipleOf": 7}),
    {"anyOf": [record(kind={"const": "cat"}, lives=COUNT), record(kind={"const": "dog"}, name=WORD)]},
    {
        "$defs": {"link": record(value=COUNT, next={"anyOf": [{"type": "null"}, {"$ref": "#/$defs/link"}]})},
        "$ref": "#/$defs/link",
    },
    {
        "type": "array",
        "prefixItems": [WORD, COUNT, {"type": ["boolean", "null"]}],
        "items": False,
        "minItems": 3,
    },
    {"allOf": [COUNT, {"minimum": 100}]},
    {
        "type": "object",
        "patternProperties": {"^[a-c]$": WORD},
        "additionalProperties": False,
        "maxProperties": 2,
    },
]


@pytest.mark.parametrize("schema", SCHEMAS)
def test_every_reply_validates(schema):
    reply = openai.OpenAI(base_url=os.environ["URL"] + "/v1", api_key="unused").chat.completions.create(
        model=os.environ.get("MODEL", "tiny"),
        messages=[{"role": "user", "content": "Make up an example, as JSON."}],
        response_format={"type": "json_schema", "json_schema": {"name": "example", "schema": schema}},
        temperature=1,
        seed=1,
        n=20,
    )
    values = [json.loads(choice.message.content) for choice in reply.choices]
    for value in values:
        jsonschema.validate(value, schema, format_checker=jsonschema.FormatChecker())
    assert len({json.dumps(value) for value in values}) > 1
