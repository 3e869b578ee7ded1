"""Types as people write them with Pydantic. Each becomes the one field of a model."""

import datetime
import decimal
import enum
import ipaddress
import pathlib
import uuid
from typing import Annotated, Any, Generic, Literal, TypeVar

import pydantic
from pydantic import BaseModel, Field

Word = Annotated[str, Field(max_length=8)]
Small = Annotated[int, Field(ge=0, le=9)]
Item = TypeVar("Item")


class Colour(enum.StrEnum):
    RED = "red"
    BLUE = "blue"


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: Small = 9


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    name: Word = "Rex"


class Tree(BaseModel):
    name: Word
    children: Annotated[list["Tree"], Field(max_length=1)] = []


class Page(BaseModel, Generic[Item]):
    items: Annotated[list[Item], Field(max_length=2)]


FIELDS: dict[str, Any] = {
    "string": str,
    "pattern": Annotated[str, Field(pattern=r"^\w{2}-\d+$", max_length=8)],
    "unanchored": Annotated[str, Field(pattern=r"ab|cd", max_length=6)],
    "integer": int,
    "positive": pydantic.PositiveInt,
    "fraction": Annotated[float, Field(gt=0, le=1)],
    "multiple": Annotated[int, Field(multiple_of=3, ge=-30, lt=30)],
    "decimal": decimal.Decimal,
    "money": Annotated[decimal.Decimal, Field(max_digits=5, decimal_places=2)],
    "bytes": bytes,
    "secret": pydantic.SecretStr,
    "path": pathlib.Path,
    "uuid": uuid.UUID,
    "uuid4": pydantic.UUID4,
    "url": pydantic.HttpUrl,
    "address": ipaddress.IPv4Address,
    "any_address": pydantic.IPvAnyAddress,
    "date": datetime.date,
    "time": datetime.time,
    "datetime": datetime.datetime,
    "timedelta": datetime.timedelta,
    "optional": Word | None,
    "optional_date": datetime.date | None,
    "union": Small | Word | bool,
    "literal": Literal["a", 2, True],
    "enum": Colour,
    "described_enum": Annotated[Level, Field(description="How much", deprecated=True)],
    "tuple": tuple[Word, Small],
    "set_of_one": Annotated[set[Small], Field(max_length=1)],
    "dict": dict[str, Small],
    "dict_of_any": dict[str, Any],
    "dict_by_enum": dict[Colour, Small],
    "dict_by_pattern": dict[Annotated[str, Field(pattern="^[a-c]$")], Small],
    "dict_by_length": dict[Word, Small],
    "dict_by_uuid": dict[uuid.UUID, Small],
    "short_dict": Annotated[dict[str, Small], Field(min_length=1, max_length=2)],
    "discriminated": Annotated[Cat | Dog, Field(discriminator="kind")],
    "recursive": Tree,
    "generic": Page[Colour],
    "json": pydantic.Json[list[int]],
    "extra": Annotated[Word, Field(examples=["a"], json_schema_extra={"x-widget": "line"})],
}

SCHEMAS = {
    name: pydantic.create_model("Model", value=(field, ...)).model_json_schema()
    for name, field in FIELDS.items()
}
SCHEMAS["recursive_root"] = Tree.model_json_schema()
