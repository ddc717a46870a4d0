"""Loads a JSON Schema or a pydantic model, and validates replies against it."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from jsonschema import Draft202012Validator, SchemaError, ValidationError
from jsonschema.exceptions import best_match
from jsonschema.validators import validator_for
from pydantic import BaseModel, PydanticUserError
from pydantic import ValidationError as ModelError
from referencing import Registry, Resource
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from rollmill.pipeline import limits
from rollmill.pipeline.envs import user_code
from rollmill.pipeline.envs.structured.extraction import InvalidOutputError, json_object
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.hashing import stable_hash
from rollmill.pipeline.inputs.text_files import detect_encoding
from rollmill.pipeline.text import json_column, shortened
from rollmill.schemas.records import JsonSchema, Message

_INSTRUCTION = "Give your answer as one JSON object that fits this JSON Schema:\n"
_LONGEST_ERROR = 300
_NO_DOWNLOADS: Registry[Any] = Registry()  # jsonschema's default one fetches a remote `$ref`


class OutputSchema:
    def __init__(self, reference: str) -> None:
        self.model: type[BaseModel] | None = None
        if user_code.is_user_code(reference):
            self.model = _load_model(reference)
            asked, stored = _schemas_of(self.model)
        else:
            asked = stored = _read_file(Path(reference))
        kind = validator_for(asked, default=Draft202012Validator)
        try:
            kind.check_schema(asked)
        except SchemaError as error:
            if self.model is None:  # pydantic has its own dialect of `pattern`
                raise InputError(f"{reference} is no valid JSON Schema: {_said(error)}.") from None
        _refuse_unknown_references(asked, reference)
        self.asked = _of_an_object(asked, reference)
        """What the model is to write."""
        self.stored = _of_an_object(stored, reference)
        """What `fields` holds. A pydantic model may add and rename fields."""
        self.content_hash = user_code.code_hash(reference) if self.model else stable_hash(asked)
        checked = _without_patterns(asked) if self.model else asked
        self._validator = kind(checked, registry=_NO_DOWNLOADS, format_checker=kind.FORMAT_CHECKER)
        self._instruction = _INSTRUCTION + json.dumps(self.asked, ensure_ascii=False)

    def shown_in(self, prompt: list[Message]) -> list[Message]:
        """In the system message, so that the task's own words stay as they are."""
        if prompt and prompt[0]["role"] == "system":
            text = "\n\n".join(filter(None, [prompt[0]["content"], self._instruction]))
            return [{"role": "system", "content": text}, *prompt[1:]]
        return [{"role": "system", "content": self._instruction}, *prompt]

    def fields_of(self, reply: str) -> str:
        """As JSON text, or InvalidOutputError. A pydantic model's validators may raise anything."""
        value = json_object(reply)
        try:
            try:
                return self._validated(value)
            except InvalidOutputError as error:
                # OpenAI's strict mode has no optional fields: the model writes null to omit one.
                if not self._drop_refused_nulls(value):
                    raise
                try:
                    return self._validated(value)
                except InvalidOutputError:
                    raise error from None
        except RecursionError:
            raise InvalidOutputError("the reply's JSON is nested too deeply") from None

    def _validated(self, value: dict[str, Any]) -> str:
        if self.model is None:
            if error := best_match(self._validator.iter_errors(value)):
                raise InvalidOutputError(_said(error))
            return json_column(value)
        try:
            valid = self.model.model_validate_json(json_column(value))
        except ModelError as refusal:
            faults = (_at(own["loc"], own["msg"]) for own in refusal.errors())
            raise InvalidOutputError(shortened("; ".join(faults), _LONGEST_ERROR)) from None
        return json_column(json.loads(valid.model_dump_json(by_alias=True)))

    def _drop_refused_nulls(self, value: dict[str, Any]) -> bool:
        errors = _with_causes(self._validator.iter_errors(value))
        paths = {tuple(error.absolute_path) for error in errors if error.instance is None}
        named = [path for path in paths if path and isinstance(path[-1], str)]
        for *outer, name in named:
            holder: Any = value
            for key in outer:
                holder = holder[key]
            del holder[name]
        return bool(named)


def _with_causes(errors: Iterable[ValidationError]) -> Iterator[ValidationError]:
    for error in errors:
        yield error
        yield from _with_causes(error.context or ())


def _said(error: ValidationError | SchemaError) -> str:
    return _at(error.absolute_path, shortened(error.message, _LONGEST_ERROR))


def _at(path: Iterable[str | int], fault: str) -> str:
    return ": ".join(filter(None, [".".join(map(str, path)), fault]))


def _without_patterns(schema: JsonSchema) -> Any:
    def kept(part: dict[str, Any]) -> dict[str, Any]:
        return {k: v for k, v in part.items() if k != "pattern" or not isinstance(v, str)}

    return json.loads(json.dumps(schema), object_hook=kept)


def _load_model(reference: str) -> type[BaseModel]:
    found = user_code.load(reference)
    if not (isinstance(found, type) and issubclass(found, BaseModel)):
        raise InputError(
            f"env.schema: {reference} is no subclass of pydantic.BaseModel. Name one as "
            "FILE.py:CLASS, or give a JSON Schema as FILE.json."
        )
    return found


def _schemas_of(model: type[BaseModel]) -> tuple[JsonSchema, JsonSchema]:
    try:
        return model.model_json_schema(), model.model_json_schema(mode="serialization")
    except PydanticUserError as error:
        raise InputError(f"{model.__name__} has no JSON Schema: {error.message}") from None


def _read_file(path: Path) -> JsonSchema:
    if path.suffix != ".json":
        raise InputError(f"env.schema is FILE.json or FILE.py:CLASS, and not {str(path)!r:.200}.")
    try:
        if path.stat().st_size > limits.RECIPE_BYTES:
            raise InputError(f"{path} is over the {limits.RECIPE_BYTES:,} bytes of a schema.")
        with path.open("rb") as file:
            encoding = detect_encoding(file)
        schema = json.loads(path.read_text(encoding).lstrip("\ufeff"))
    except OSError as error:
        raise InputError(f"Cannot read the schema {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"The schema {path} is not valid JSON: {error}.") from None
    for wrapper in ("json_schema", "schema"):  # OpenAI's `response_format`
        if isinstance(schema, dict) and "properties" not in schema:
            schema = schema.get(wrapper, schema)
    if not isinstance(schema, dict) or not isinstance(schema.get("$schema", ""), str):
        raise InputError(f"{path} is no JSON Schema.")
    return schema


def _refuse_unknown_references(schema: JsonSchema, name: str) -> None:
    root = Resource.from_contents(schema, default_specification=DRAFT202012)
    waiting = [(root, _NO_DOWNLOADS.resolver_with_root(root))]
    while waiting:
        part, resolver = waiting.pop()
        for key in ("$ref", "$dynamicRef"):
            if isinstance(part.contents, dict) and (target := part.contents.get(key)):
                try:
                    resolver.lookup(target)
                except Unresolvable:
                    raise InputError(
                        f"The schema {name} refers to {target:.200}, which it does not hold. No "
                        "other file or URL is read: copy that schema into its `$defs`."
                    ) from None
        waiting += [(own, resolver.in_subresource(own)) for own in part.subresources()]


def _of_an_object(schema: JsonSchema, name: str) -> JsonSchema:
    """With its properties at the top, where pydantic gives a recursive model only a `$ref`."""
    if target := schema.get("$ref"):
        root = Resource.from_contents(schema, default_specification=DRAFT202012)
        inner = _NO_DOWNLOADS.resolver_with_root(root).lookup(target).contents
        if isinstance(inner, dict):
            schema = inner | {key: own for key, own in schema.items() if key != "$ref"}
    if schema.get("type", "properties" in schema and "object") != "object":
        raise InputError(
            f'The schema {name} must describe an object: {{"type": "object", "properties": ...}}. '
            "Its properties become the columns, so make a list one of them."
        )
    return {"type": "object"} | schema
