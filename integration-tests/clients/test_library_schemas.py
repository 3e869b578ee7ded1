"""What Zod and Pydantic write is accepted, and what the model then writes is valid."""

import json
import os
from pathlib import Path

import jsonschema
import openai
import pytest
from schemas import pydantic_models

ZOD = json.loads((Path(__file__).parent / "schemas/zod.json").read_text())
SCHEMAS = {f"zod-{name}": schema for name, schema in ZOD.items()}
SCHEMAS |= {f"pydantic-{name}": schema for name, schema in pydantic_models.SCHEMAS.items()}

client = openai.OpenAI(base_url=os.environ["URL"] + "/v1", api_key="unused")


def ending_bias():
    """Random weights end a value only if they are pushed to."""

    def tokens(character):
        body = {"model": "tiny", "prompt": "\n" + character}
        piece = client.post("../tokenize", body=body, cast_to=object)["tokens"][-1]
        return [piece, 3 + ord(character)]

    return {str(token): 7 for character in '"]}@.:' for token in tokens(character)}


BIAS = ending_bias()


@pytest.mark.parametrize("name", SCHEMAS)
def test_every_reply_validates(name):
    schema = SCHEMAS[name]
    reply = client.chat.completions.create(
        model="tiny",
        messages=[{"role": "user", "content": "Make up an example, as JSON."}],
        response_format={"type": "json_schema", "json_schema": {"name": "example", "schema": schema}},
        logit_bias=BIAS,
        temperature=1,
        seed=1,
        n=8,
    )
    whole = [choice.message.content for choice in reply.choices if choice.finish_reason == "stop"]
    assert len(whole) >= 6
    for text in whole:
        jsonschema.validate(
            json.loads(text), schema, format_checker=jsonschema.Draft202012Validator.FORMAT_CHECKER
        )
