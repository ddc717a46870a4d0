"""Builds the body of a chat request, and learns which fields this endpoint accepts.

Endpoints refuse a field in words of their own, and may quote a prompt in refusing that. So a
refused request is tried without the suspect, which is only given up for good if that succeeds.
"""

import json
import logging
import re
from dataclasses import dataclass, field
from typing import Any

from rollmill.pipeline.engines.base import SampleRequest
from rollmill.pipeline.engines.http.errors import InternalError, TooLargeError, server_message
from rollmill.pipeline.engines.openai.response import RETURNED_FIELDS
from rollmill.pipeline.engines.openai.response_format import response_formats
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.recipe.engine import EngineSettings, SamplingSettings
from rollmill.pipeline.recipe.secrets import with_variables
from rollmill.schemas.records import Message, ToolCall

log = logging.getLogger(__name__)

SAMPLING_FIELDS = ("temperature", "top_p", "top_k")
USE_TEXT_VERDICTS = "Set judge.verdict=text, with a new --out"

_MAX_TOKENS_FIELDS = (
    "max_tokens",
    "max_completion_tokens",
)  # some servers ignore the one, some the other
_OUT_OF_RANGE = re.compile(
    r"too (large|high|big)|range|between|at most|above|exceed|(less|greater) than|[<>]=", re.I
)
_ABOUT_TOOLS = re.compile(r"\btools?\b|tool_choice|\bfunctions?\b", re.I)
_ABOUT_FORMAT = re.compile(r"response[_ ]format|schema|json[_ ](object|mode)|grammar", re.I)
_ABOUT_LOGPROBS = re.compile(r"log[_ -]?prob", re.I)
_FEW_TOP_TOKENS = 5
_MANY_TOP_TOKENS = f"a top_logprobs above {_FEW_TOP_TOKENS}"
_SHORT_RESPONSES_TO_LEARN = 3
_INTERNAL_ERRORS_TO_SUSPECT_N = 2


@dataclass
class Fallback:
    """What one request tries to do without, after a refusal."""

    omitted: set[str] = field(default_factory=set)
    max_choices: int | None = None
    internal_errors: int = 0
    refused_formats: int = 0
    """How many of the schema's forms of `response_format`, from the strictest."""


class RequestBuilder:
    def __init__(self, settings: EngineSettings, *, is_openai: bool) -> None:
        self._settings, self._extra = settings, with_variables(settings.extra_body)
        self._refused = {"max_tokens"} if is_openai else set()
        if self._extra.keys() & _MAX_TOKENS_FIELDS:
            self._refused.update(_MAX_TOKENS_FIELDS)
        self._accepted: set[tuple[str, float | None]] = set()
        self._max_seen = self._short_responses = self._refused_formats = 0
        self._formats: dict[str, dict[str, Any]] = {}

    def max_choices(self, sampling: SamplingSettings) -> int:
        most = 1 if sampling.temperature == 0 else self._learnt_max_choices or sampling.group_size
        if per_minute := self._settings.tokens_per_minute:  # half is left for the prompt
            most = min(most, max(1, int(per_minute / 2 / sampling.max_tokens)))
        return min(most, sampling.group_size)

    def body(self, request: SampleRequest, fallback: Fallback) -> dict[str, Any]:
        if request.tools and "tools" in self._extra:
            raise InputError(
                "extra_body.tools would replace the environment's tools. Remove one of the two."
            )
        sampling = request.sampling
        count = min(filter(None, (request.count, fallback.max_choices, self._learnt_max_choices)))
        unsent = self._refused | fallback.omitted
        messages = [_as_sent(message, unsent) for message in request.messages]
        fields: dict[str, Any] = {
            "model": self._settings.model,
            "messages": messages,
            "tools": list(request.tools) or None,
            "response_format": self._response_format(request, fallback),
            "n": count if count > 1 else None,
            "seed": request.seed % 2**31,  # some endpoints take only 32 bits
            "chat_template_kwargs": self._settings.chat_template_kwargs or None,
            **{name: getattr(sampling, name) for name in SAMPLING_FIELDS},
            **dict.fromkeys(_MAX_TOKENS_FIELDS, sampling.max_tokens),
        }
        if request.top_tokens:
            most = _FEW_TOP_TOKENS if _MANY_TOP_TOKENS in unsent else request.top_tokens
            fields |= {"logprobs": True, "top_logprobs": most}
        if sampling.prefill:
            prefill = {"role": "assistant", "content": sampling.prefill}
            fields["messages"] = [*messages, prefill]
            fields |= {"continue_final_message": True, "add_generation_prompt": False}
        body = {
            name: value
            for name, value in fields.items()
            if value is not None and name not in unsent
        }
        return body | self._extra

    def try_fallback(self, fallback: Fallback, body: dict[str, Any], error: Exception) -> bool:
        """Makes the request simpler, and returns False if nothing is left to try."""
        count: int = body.get("n", 1)
        if isinstance(error, TooLargeError):
            fallback.max_choices = max(1, int(count * error.fraction_that_fits))
            return fallback.max_choices < count
        may_be_format = self._has_untried_format(body)
        if may_be_format and _ABOUT_FORMAT.search(server_message(error)):
            return self._try_plainer_format(fallback, body)
        if isinstance(error, InternalError):
            fallback.internal_errors += 1
            if fallback.internal_errors <= _INTERNAL_ERRORS_TO_SUSPECT_N:
                return False
        elif self._may_list_too_many(body, server_message(error)):
            fallback.omitted.add(_MANY_TOP_TOKENS)
            return True
        elif suspect := self._suspect(body, server_message(error)):
            fallback.omitted.add(suspect)
            return True
        if count <= max(1, self._max_seen):
            return may_be_format and self._try_plainer_format(fallback, body)
        fallback.max_choices = max(count // 2, self._max_seen)
        return True

    def learn(self, fallback: Fallback, body: dict[str, Any], wanted: int, got: int) -> None:
        """From a request that succeeded."""
        for name in sorted(fallback.omitted - self._refused):
            if name not in _MAX_TOKENS_FIELDS:
                log.warning("%s refuses %s, so none is sent.", self._settings.model, name)
        self._refused |= fallback.omitted
        if fallback.refused_formats > self._refused_formats:
            self._refused_formats = fallback.refused_formats
            names = [*self._formats, "the schema in the prompt alone"]
            log.warning(
                "%s refuses %s, so it gets %s. Replies are still validated.",
                *(self._settings.model, *names[self._refused_formats - 1 :][:2]),
            )
        self._accepted.update(_field_key(body, name) for name in body)
        if got > self._max_seen:
            self._max_seen, self._short_responses = got, 0
        self._short_responses += wanted > self._max_seen

    def names_a_setting(self, error: Exception, body: dict[str, Any]) -> bool:
        names = [name for name in body if name not in ("model", "messages")]
        is_about_tools = "tools" in body and refuses_tools(error)
        return is_about_tools or bool(_mentioned(names, server_message(error)))

    def explain(self, error: Exception, body: dict[str, Any]) -> InputError:
        """For a request that is refused whatever its prompt."""
        mentioned = _mentioned(list(body), server_message(error))
        if extra := [name for name in mentioned if name in self._extra]:
            advice = f"Remove {extra[0]} from extra_body, or correct it"
        elif "tools" in body and refuses_tools(error):
            return InputError(
                f"{self._settings.model} refuses the environment's tools. Use a model and server "
                "that take them (vLLM needs --enable-auto-tool-choice and --tool-call-parser, "
                f"llama.cpp --jinja), or --engine vllm. {error}"
            )
        elif "logprobs" in body and _ABOUT_LOGPROBS.search(server_message(error)):
            advice = USE_TEXT_VERDICTS
        elif isinstance(error, TooLargeError) or set(mentioned) & set(_MAX_TOKENS_FIELDS):
            advice = "Lower max_tokens"
        elif sampling := [name for name in mentioned if name in SAMPLING_FIELDS]:
            advice = f"Change {sampling[0]}, or set it to null"
        else:
            advice = "Check extra_body and the model" if self._extra else "Check the model"
        return InputError(
            f"Requests to {self._settings.model} are refused whatever the prompt. {advice}. {error}"
        )

    @property
    def _learnt_max_choices(self) -> int | None:
        """An endpoint that has once given a whole group is always asked for one."""
        return self._max_seen if self._short_responses >= _SHORT_RESPONSES_TO_LEARN else None

    def _response_format(self, request: SampleRequest, fallback: Fallback) -> dict[str, Any] | None:
        if request.schema is None or request.sampling.prefill:  # the JSON would begin twice
            return None
        self._formats = self._formats or response_formats(request.schema)  # a run has one schema
        refused = max(self._refused_formats, fallback.refused_formats)
        return next(iter(list(self._formats.values())[refused:]), None)

    def _has_untried_format(self, body: dict[str, Any]) -> bool:
        is_ours = "response_format" in body and "response_format" not in self._extra
        return is_ours and _field_key(body, "response_format") not in self._accepted

    def _try_plainer_format(self, fallback: Fallback, body: dict[str, Any]) -> bool:
        fallback.refused_formats = list(self._formats.values()).index(body["response_format"]) + 1
        fallback.max_choices = None
        return True

    def _may_list_too_many(self, body: dict[str, Any], message: str) -> bool:
        is_ours = "top_logprobs" in body and "top_logprobs" not in self._extra
        is_many = is_ours and body["top_logprobs"] > _FEW_TOP_TOKENS
        return is_many and bool(_ABOUT_LOGPROBS.search(message))

    def _suspect(self, body: dict[str, Any], message: str) -> str | None:
        """A top-p or top-k is never given up: only the user sets one, and it changes the data."""
        names = ["seed", "chat_template_kwargs"]
        if not _OUT_OF_RANGE.search(message):
            names += ["temperature", *["top_p"] * (body.get("top_p") == 1)]
            names += _MAX_TOKENS_FIELDS if body.keys() >= set(_MAX_TOKENS_FIELDS) else ()
        ours = [name for name in names if name in body and name not in self._extra]
        untried = [name for name in ours if _field_key(body, name) not in self._accepted]
        untried += [name for name in RETURNED_FIELDS if any(name in m for m in body["messages"])]
        return next(iter(_mentioned(untried, message)), None)


def _as_sent(message: Message, unsent: set[str]) -> Message:
    """A reply goes back as the endpoint gave it: its reasoning in the field that it came in."""
    sent = dict(message)
    returned = dict(sent.pop("provider_fields", {}))
    if message["role"] != "assistant":
        return sent
    content = message["content"] or ""
    if name := returned.pop("reasoning_in", None):
        reasoning, _, content = content.partition("</think>")
        returned[name] = reasoning[len("<think>") :]
    sent |= {key: value for key, value in returned.items() if key not in unsent}
    if calls := message.get("tool_calls"):
        return sent | {"content": content or None, "tool_calls": list(map(_call_as_sent, calls))}
    return sent | {"content": content}


def _call_as_sent(call: ToolCall) -> ToolCall:
    """Endpoints refuse a conversation with a call that has no name, or no JSON for arguments."""
    if call["function"]["name"]:
        return call
    text = json.dumps({"text": call["function"]["arguments"]}, ensure_ascii=False)
    return call | {"function": {"name": "malformed_call", "arguments": text}}


def refuses_tools(error: Exception) -> bool:
    return bool(_ABOUT_TOOLS.search(server_message(error)))


def _field_key(body: dict[str, Any], name: str) -> tuple[str, float | None]:
    """A reasoning model may take a temperature of 1, and no other."""
    return name, body[name] if name in SAMPLING_FIELDS else None


def _mentioned(names: list[str], message: str) -> list[str]:
    """In the order of their first mention, as in "A is not supported; use B"."""
    found = {name: re.search(rf"\b{re.escape(name)}\b", message, re.I) for name in names}
    offsets = {name: mention.start() for name, mention in found.items() if mention}
    return sorted(offsets, key=offsets.__getitem__)
