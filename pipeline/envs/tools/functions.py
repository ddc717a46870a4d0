"""A typed Python function as a tool."""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import Annotated, Any, get_type_hints

from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import to_json

from rollmill.pipeline.envs.episode_calls import CallTimeoutError, HeldUpError, UserCall
from rollmill.pipeline.envs.tools.tool import (
    ProcessSlot,
    Tool,
    ToolResult,
    ToolSource,
    took_too_long,
    tool_schema,
    without_addresses,
)
from rollmill.pipeline.errors import InputError, RollmillError
from rollmill.pipeline.scoring.judges.client import NoAnswerError
from rollmill.pipeline.scoring.verdict import Verdict
from rollmill.schemas.records import ToolSchema

_NAME = re.compile(r"\w{1,64}", re.ASCII)  # what the providers' APIs accept
_FAULTS_SHOWN = 5
_CONFIG = ConfigDict(extra="forbid", coerce_numbers_to_str=True)


class FunctionSource(ToolSource):
    def __init__(self, function: Callable[..., Any]) -> None:
        self._tool = FunctionTool(function)

    def tools(self, slot: ProcessSlot) -> list[Tool]:
        return [self._tool]


class FunctionTool(Tool):
    def __init__(
        self, function: Callable[..., Any], *, has_state: bool = False, is_own: bool = False
    ) -> None:
        """`is_own`: the episode gave it, and not the recipe."""
        self._function, self._is_own = function, is_own
        self._signature = signature_of(function)
        self._is_shared = not is_own or _is_module_level(function)
        self.schema = self._signature.schema
        self.has_state = has_state and not self._is_shared

    async def run(self, arguments: dict[str, Any], timeout_s: float) -> ToolResult:
        call = None
        try:
            try:
                bound = self._signature.bind(self._function, arguments)
            except ValidationError as error:
                return wrong_arguments(self.name, error)
            call = UserCall(bound, timeout_s, on_any_thread=self._is_shared)
            value = await call.run()
            if not isinstance(value, Verdict):
                return ToolResult(_as_text(value), seconds=call.seconds)
        except CallTimeoutError:
            return ToolResult.error(took_too_long(self.name, timeout_s), timeout_s)
        except (RollmillError, NoAnswerError, HeldUpError):
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {error}".removesuffix(": ")
            return ToolResult.error(without_addresses(cause), call.seconds if call else 0.0)
        if not self._is_own:
            raise InputError(
                f"The tool {self.name} returned a Verdict, which only those in Episode.tools may."
            )
        return ToolResult("The episode has ended.", seconds=call.seconds, verdict=value)


@dataclass(frozen=True)
class Signature:
    schema: ToolSchema
    model: type[BaseModel]
    parameters: dict[str, inspect.Parameter]
    """By the model's field."""

    def bind(self, function: Callable[..., Any], arguments: dict[str, Any]) -> partial[Any]:
        """With the arguments converted to their types. Raises ValidationError."""
        valid = self.model.model_validate(arguments)
        positional, named = [], {}
        for key, parameter in self.parameters.items():
            if parameter.kind is parameter.POSITIONAL_ONLY:
                positional.append(getattr(valid, key))
            elif parameter.name in arguments or isinstance(parameter.default, FieldInfo):
                named[parameter.name] = getattr(valid, key)
        return partial(function, *positional, **named)


def wrong_arguments(name: str, error: ValidationError) -> ToolResult:
    faults = [
        f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}"
        for fault in error.errors(include_url=False)[:_FAULTS_SHOWN]
    ]
    return ToolResult.error(f"wrong arguments for {name}. {'; '.join(faults)}.")


def signature_of(function: Callable[..., Any]) -> Signature:
    """Raises InputError if no schema can be made."""
    plain = function.func if isinstance(function, partial) else function
    name = getattr(plain, "__name__", type(plain).__name__)
    try:
        return _signature(_Declaration.of(function, plain, name))
    except Exception as error:
        cause = str(error).partition("\n")[0].partition(". Set `arbitrary_types")[0].rstrip(".")
        raise InputError(f"{name} cannot be a tool: {cause}.") from error


@dataclass(frozen=True)
class _Declaration:
    """Equal for the methods of all episodes, and for closures that differ only in their cells."""

    name: str
    doc: str
    module: int
    text: str
    annotations: tuple[Any, ...] = field(hash=False)
    parameters: list[inspect.Parameter] = field(compare=False)
    namespace: dict[str, Any] = field(compare=False)

    @classmethod
    def of(cls, function: Callable[..., Any], plain: Any, name: str) -> "_Declaration":
        if not inspect.isroutine(inner := inspect.unwrap(plain)):
            raise TypeError("it is not a function or a method")
        if inspect.isgeneratorfunction(plain) or inspect.isasyncgenfunction(plain):
            raise TypeError("it yields, and must return its result")
        if not _NAME.fullmatch(name):
            raise TypeError("its name must be at most 64 ASCII letters, digits and underscores")
        # What `partial` has fixed, such as a key, is not the model's to see or change.
        fixed = function.keywords if isinstance(function, partial) else {}
        parameters = [
            own for own in inspect.signature(function).parameters.values() if own.name not in fixed
        ]
        namespace = getattr(inner, "__globals__", {})
        text = repr([(own.name, own.kind, own.default) for own in parameters])
        annotations = tuple(own.annotation for own in parameters)
        doc = inspect.getdoc(plain) or ""
        return cls(name, doc, id(namespace), text, annotations, parameters, namespace)


@lru_cache(1024)
def _signature(declared: _Declaration) -> Signature:
    import docstring_parser  # every command would wait for it

    for own in declared.parameters:
        if own.kind in (own.VAR_POSITIONAL, own.VAR_KEYWORD):
            raise TypeError(f"it takes {own}, and each parameter needs a name of its own")
        if own.annotation is own.empty:
            raise TypeError(f"its parameter {own.name} has no type")
    written = SimpleNamespace(__annotations__={p.name: p.annotation for p in declared.parameters})
    types = get_type_hints(written, declared.namespace, include_extras=True)
    # Under other names, since a model's field cannot be called `schema` or `_id`.
    parameters = {f"p{place}": own for place, own in enumerate(declared.parameters)}
    fields: dict[str, Any] = {
        key: (
            Annotated[types[own.name], Field(alias=own.name)],
            ... if own.default is own.empty else own.default,
        )
        for key, own in parameters.items()
    }
    model = create_model(declared.name, __config__=_CONFIG, **fields)
    schema = model.model_json_schema(schema_generator=_WithoutTitles)
    doc = docstring_parser.parse(declared.doc)
    for described in doc.params:
        if described.description and described.arg_name in schema["properties"]:
            text = " ".join(described.description.split())
            schema["properties"][described.arg_name].setdefault("description", text)
    shown = {"type": "object", "properties": schema["properties"]}
    shown |= {key: schema[key] for key in ("required", "$defs") if key in schema}
    description = (doc.description or "").strip()
    return Signature(tool_schema(declared.name, description, shown), model, parameters)


class _WithoutTitles(GenerateJsonSchema):
    """They repeat each name, in every prompt."""

    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def _is_module_level(function: Callable[..., Any]) -> bool:
    return inspect.isfunction(function) and "<locals>" not in function.__qualname__


def _as_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    return to_json(_ordered(value), fallback=_plain).decode()


def _ordered(value: Any) -> Any:
    """A set's order differs from one process to the next, and a replay compares results."""
    if isinstance(value, set | frozenset):
        return sorted(value, key=None if all(isinstance(v, int | float) for v in value) else repr)
    if isinstance(value, dict):
        return {key: _ordered(item) for key, item in value.items()}
    return [_ordered(item) for item in value] if isinstance(value, list | tuple) else value


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else without_addresses(str(value))
