"""A schema as OpenAI's `response_format`, from the strictest form down to the plainest."""

from typing import Any

from rollmill.schemas.records import JsonSchema

FORMS = ("a strict JSON Schema", "a JSON Schema", "JSON mode")

# Strict mode refuses a schema with a keyword that it lacks. Replies are still validated by all.
_KEPT = (
    *("type", "description", "title", "enum", "const", "pattern", "minItems", "maxItems"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
)
_FORMATS = ("date", "date-time", "time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid")
# These may allow properties or items that the strict schema would forbid.
_NOT_STRICT = {
    *("allOf", "if", "patternProperties", "dependentSchemas", "dependencies"),
    *("unevaluatedProperties", "prefixItems", "$dynamicRef"),
}


class _NotStrictError(Exception):
    pass


def response_formats(schema: JsonSchema) -> dict[str, dict[str, Any]]:
    """By those of FORMS that the schema has, in their order."""

    def named(own: JsonSchema, *, strict: bool) -> dict[str, Any]:
        described = {"name": "output", "schema": own, "strict": strict}
        return {"type": "json_schema", "json_schema": described}

    formats = {FORMS[1]: named(schema, strict=False), FORMS[2]: {"type": "json_object"}}
    try:
        return {FORMS[0]: named(_strict(schema), strict=True)} | formats
    except _NotStrictError:
        return formats


def _strict(schema: Any) -> JsonSchema:
    """Every object is closed, and every property required: an optional one may be null instead."""
    if not isinstance(schema, dict) or schema.keys() & _NOT_STRICT:
        raise _NotStrictError
    if "$ref" in schema:
        if "properties" in schema:
            raise _NotStrictError
        return {"$ref": schema["$ref"]}  # it may have no neighbours
    strict = {key: schema[key] for key in _KEPT if key in schema}
    if schema.get("format") in _FORMATS:
        strict["format"] = schema["format"]
    for key in ("$defs", "definitions"):
        if key in schema:
            strict[key] = {name: _strict(own) for name, own in schema[key].items()}
    if options := schema.get("anyOf") or schema.get("oneOf"):
        if "properties" in schema:
            raise _NotStrictError
        return strict | {"anyOf": [_strict(own) for own in options]}
    kinds = strict.setdefault("type", _implied_type(schema))
    if not kinds:
        raise _NotStrictError
    if "array" in kinds:
        strict["items"] = _strict(schema.get("items"))
    return strict | _closed(schema) if "object" in kinds else strict


def _implied_type(schema: JsonSchema) -> str | None:
    values = schema.get("enum") or [schema.get("const")]
    if all(isinstance(value, str) for value in values):
        return "string"
    return "object" if "properties" in schema else None


def _closed(schema: JsonSchema) -> JsonSchema:
    properties, required = schema.get("properties", {}), schema.get("required", [])
    if not properties or schema.get("additionalProperties", False) is not False:
        raise _NotStrictError  # a mapping with keys of the model's choice
    if not properties.keys() >= set(required):
        raise _NotStrictError
    strict = {name: _strict(own) for name, own in properties.items()}
    return {
        "properties": {k: own if k in required else _nullable(own) for k, own in strict.items()},
        "required": list(properties),
        "additionalProperties": False,
    }


def _nullable(schema: JsonSchema) -> JsonSchema:
    null = {"type": "null"}
    return schema if null in schema.get("anyOf", ()) else {"anyOf": [schema, null]}
