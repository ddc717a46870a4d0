"""`server.args`, read as vLLM's own parser reads them, without needing vLLM."""

import math
import re
from collections.abc import Collection, Sequence
from typing import Any

from rollmill.pipeline.errors import InputError

CONTEXT = "--max-model-len"
MEMORY_SHARE = "--gpu-memory-utilization"
TENSOR_PARALLEL = "--tensor-parallel-size"
PIPELINE_PARALLEL = "--pipeline-parallel-size"
_PARALLEL = {
    "-tp": TENSOR_PARALLEL,
    "-pp": PIPELINE_PARALLEL,
    "-dp": "--data-parallel-size",
    "-pcp": "--prefill-context-parallel-size",
}
_ALIASES = _PARALLEL | {"-q": "--quantization", "--device-memory-utilization": MEMORY_SHARE}

_PRIVATE = "a server that rollmill starts is on a private socket. For another, use --base-url"
_EXACT = "the stored log-probabilities would not be those of the model that the rows name"
# Why each is refused, and the values that are not.
_REFUSED: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("--host", "--port", "--uds", "--grpc", "--grpc-port"), (_PRIVATE,)),
    **dict.fromkeys(("--ssl-keyfile", "--ssl-certfile", "--headless"), (_PRIVATE,)),
    **dict.fromkeys(("--model", "--revision"), ("set `model` and `revision` beside `server`",)),
    **dict.fromkeys(("--logits-processors", "--watermark-config"), (_EXACT,)),
    "--override-generation-config": ("sampling is set under `sampling`, and stored with the rows",),
    "--generation-config": ("sampling is set under `sampling`, and stored with the rows", "vllm"),
    "--logprobs-mode": (_EXACT, "processed_logprobs", "raw_logprobs"),
    "--config": ("rollmill has to see the arguments, so list those of the file here",),
    "--device-ids": ("choose GPUs with server.gpus",),
}
# vLLM takes any start of a name that is unique.
_KNOWN = {*_REFUSED, *_ALIASES, *_ALIASES.values(), CONTEXT, "--dtype", "--load-format"}
_KNOWN.add("--watermark")  # a flag of its own, and not short for --watermark-config
_FLAG = re.compile(r"--?[A-Za-z]")
_LENGTH = re.compile(r"(\d+(?:\.\d+)?)([kKmM]?)")
_UNITS = {"": 1, "k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}


class ServerArgs:
    """Of a flag that is given twice, the last counts."""

    def __init__(self, words: Sequence[Any]) -> None:
        self._flags: list[tuple[str, list[Any]]] = []
        for word in words:
            if _FLAG.match(str(word)):
                self._flags.append((_full_name(str(word)), [word]))
            elif self._flags:
                self._flags[-1][1].append(word)
            else:
                self._flags.append(("", [word]))

    @property
    def names(self) -> set[str]:
        return {name for name, _ in self._flags}

    def words(self, without: Collection[str] = ()) -> list[Any]:
        return [word for name, words in self._flags if name not in without for word in words]

    def added_to(self, others: Sequence[Any]) -> list[Any]:
        """These win where both have a flag."""
        return ServerArgs(others).words(without=self.names) + self.words()

    def value(self, name: str) -> str | None:
        """Empty for a switch, and `no` for one that is turned off."""
        for own, (flag, *values) in reversed(self._flags):
            if own == name:
                if flag.startswith(("--no-", "--no_")):
                    return "no"
                return " ".join(map(str, [*flag.split("=", 1)[1:], *values]))
        return None

    def size(self, name: str) -> int:
        """Of one kind of parallelism."""
        if (value := self.value(name)) is None:
            return 1
        if not value.strip().isdecimal() or not int(value):
            raise InputError(f"In server.args, {name} needs a whole number, not '{value}'.")
        return int(value)

    def gpu_count(self) -> int:
        return math.prod(map(self.size, _PARALLEL.values()))

    def sets_parallelism(self) -> bool:
        return not self.names.isdisjoint(_PARALLEL.values())

    def context(self) -> int | None:
        """None also for `auto`, which is as much as fits."""
        found = _LENGTH.fullmatch(self.value(CONTEXT) or "")
        return int(float(found[1]) * _UNITS[found[2]]) if found else None

    def memory_share(self) -> float | None:
        if (value := self.value(MEMORY_SHARE)) is None:
            return None
        try:
            if 0 < float(value) <= 1:
                return float(value)
        except ValueError:
            pass
        raise InputError(f"In server.args, {MEMORY_SHARE} is a share such as 0.8, not '{value}'.")

    def refuse_unsafe(self) -> None:
        for name, words in self._flags:
            if not name:
                raise InputError(f"server.args must start with a flag, not with '{words[0]}'.")
            if name.startswith("--") and " " in name:
                raise InputError(f"In server.args, write '{words[0]}' as separate items.")
            if name == "--load-format" and self.value(name) == "dummy":
                raise InputError(f"server.args cannot have {name} dummy: {_EXACT}.")
            if refusal := _REFUSED.get(name.partition(".")[0]):
                why, *allowed = refusal
                if self.value(name) not in allowed:
                    raise InputError(f"server.args cannot have {' '.join(words)}: {why}.")


def _full_name(flag: str) -> str:
    name, dot, key = flag.partition("=")[0].partition(".")
    name = name.replace("_", "-")
    name = "--" + name.removeprefix("--no-") if name.startswith("--no-") else name
    longer = [known for known in _KNOWN if known.startswith(name)]
    if name not in _KNOWN and name.startswith("--") and len(longer) == 1:
        [name] = longer
    return _ALIASES.get(name, name) + dot + key
