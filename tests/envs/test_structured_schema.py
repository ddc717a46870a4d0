import json
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator

from rollmill.pipeline.engines.openai.response_format import FORMS, response_formats
from rollmill.pipeline.envs.structured.extraction import InvalidOutputError
from rollmill.pipeline.envs.structured.schema import OutputSchema
from rollmill.pipeline.errors import InputError

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "born": {"type": "string", "format": "date"},
        "pet": {"$ref": "#/$defs/pet", "description": "If any"},
    },
    "required": ["name"],
    "$defs": {
        "pet": {
            "type": "object",
            "properties": {"name": {"type": "string"}, "kg": {"type": "number", "default": 1}},
        }
    },
}
MODELS = """
from pydantic import BaseModel, Field, computed_field, field_validator

class Topic(BaseModel):
    title: str = Field(alias="Title", pattern=r"^\\p{L}+$")
    depth: int = 3
    parts: list["Topic"] = []

    @field_validator("title")
    @classmethod
    def lower(cls, title):
        assert title != "No", "not that"
        return title.lower()

    @computed_field
    def size(self) -> int:
        return len(self.parts)
"""


def schema_of(tmp_path, content, encoding="utf-8"):
    text = content if isinstance(content, str) else json.dumps(content)
    (path := tmp_path / "schema.json").write_text(text, encoding)
    return OutputSchema(str(path))


@pytest.mark.parametrize(
    "reply",
    [
        "ANSWER",
        "```json\nANSWER\n```",
        '<think>Perhaps {"name": "draft"</think>\nANSWER',
        'For the set {1, 2}, first {"name": "draft"}, but no:\n```\nANSWER\n```\nDone {ok}.',
    ],
)
def test_the_answer_is_found_amid_reasoning_and_fences(tmp_path, reply):
    answer = {"name": 'A "} B\\', "pet": {"name": "é"}}
    reply = reply.replace("ANSWER", json.dumps(answer))
    assert json.loads(schema_of(tmp_path, PERSON).fields_of(reply)) == answer


def test_think_tags_in_a_string_are_text(tmp_path):
    reply = '{"name": "<think>a</think><think>"}'
    schema = schema_of(tmp_path, PERSON)
    assert schema.fields_of(reply) == schema.fields_of(f"<think>so</think>{reply}") == reply


@pytest.mark.parametrize(
    ("reply", "fault"),
    [
        ("Ada", "no JSON object"),
        ('<think>{"name": "Ada"}', "ends in its reasoning"),
        ('{"name": "Ada", "pet": {"name": "Rex"},}', "malformed"),
        ('{"name": "Ada", "pet": {"name": "Rex"}', "malformed"),
        ("""{'pet': {"name": "Rex"}}""", "malformed"),
        ('Both: [{"name": "Ada"}, {"name": "Bo"}]', "not an object"),
        ('{"name": "Ada"}\n{"name": "Bo"}', "series"),
        ('{"name": "Ada", "pet": {"kg": NaN}}', "finite"),
        ('{"name": "Ada", "pet": {"kg": 1e999}}', "finite"),
        ('{"name": "Ada", "born": "May"}', "born: 'May' is not a 'date'"),
        ('{"name": null}', "name: None is not"),
        pytest.param('{"a":' * 20_000, "malformed", id="deep"),
    ],
)
def test_an_invalid_reply_is_refused_with_its_fault(tmp_path, reply, fault):
    with pytest.raises(InvalidOutputError, match=fault):
        schema_of(tmp_path, PERSON).fields_of(reply)


def test_strict_mode_can_still_leave_an_optional_field_out(tmp_path):
    strict = response_formats(PERSON)[FORMS[0]]["json_schema"]["schema"]
    for part in (strict, strict["$defs"]["pet"]):
        assert part["required"] == list(part["properties"])
        assert part["additionalProperties"] is False
    assert strict["properties"]["pet"]["anyOf"][0] == {"$ref": "#/$defs/pet"}
    assert "default" not in json.dumps(strict)
    reply = {"name": "Ada", "born": None, "pet": {"name": "Rex", "kg": None}}
    Draft202012Validator(strict).validate(reply)
    fields = schema_of(tmp_path, PERSON).fields_of(json.dumps(reply))
    assert json.loads(fields) == {"name": "Ada", "pet": {"name": "Rex"}}


@pytest.mark.parametrize(
    "part", [{"type": "object", "additionalProperties": {"type": "integer"}}, {}, {"type": "array"}]
)
def test_a_schema_that_strict_mode_would_narrow_is_sent_as_it_is(part):
    schema = {"type": "object", "properties": {"any": part}}
    first = next(iter(response_formats(schema).values()))["json_schema"]
    assert (first["schema"], first["strict"]) == (schema, False)


def test_a_pydantic_model_validates_converts_and_describes_its_fields(tmp_path):
    (path := tmp_path / "models.py").write_text(MODELS)
    schema = OutputSchema(f"{path}:Topic")
    fields = json.loads(schema.fields_of('{"Title": "Éa", "depth": null}'))
    assert fields == {"Title": "éa", "depth": 3, "parts": [], "size": 0}
    assert list(schema.stored["properties"]) == list(fields)
    assert "size" not in schema.asked["properties"]
    with pytest.raises(InvalidOutputError, match=r"parts\.0\.Title: Assertion failed, not that"):
        schema.fields_of('{"Title": "A", "parts": [{"Title": "No"}]}')
    with pytest.raises(InputError, match=r"FILE\.py:CLASS"):
        OutputSchema(str(path))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_saved_response_format_reads_as_its_schema(tmp_path, encoding):
    wrapped = {"type": "json_schema", "json_schema": {"name": "p", "schema": PERSON}}
    assert schema_of(tmp_path, wrapped, encoding).asked == PERSON


@pytest.mark.parametrize(
    ("content", "fault"),
    [
        ('{"type": "object",}', "not valid JSON.*line 1"),
        ({"type": "array", "items": PERSON["properties"]["name"]}, "must describe an object"),
        ({"name": "string"}, "must describe an object"),
        ({"properties": {"a": {"type": "str"}}}, "no valid JSON Schema: properties.a.type"),
        ({"properties": {"a": {"$ref": "#/$defs/gone"}}}, "does not hold"),
        ([], "no JSON Schema"),
    ],
)
def test_a_bad_schema_is_named(tmp_path, content, fault):
    with pytest.raises(InputError, match=fault):
        schema_of(tmp_path, content)


def test_no_other_schema_is_fetched(tmp_path):
    (other := Path(tmp_path, "other.json")).write_text('{"type": "string"}')
    with pytest.raises(InputError, match="No other file or URL is read"):
        schema_of(tmp_path, {"properties": {"a": {"items": {"$ref": other.as_uri()}}}})
