"""A policy's log-probabilities of a fixed text, to check that a server has loaded that policy."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

from rollmill.pipeline.durable import read_json, write_json
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.models.chat_format import ChatFormat
from rollmill.pipeline.models.policy import PROBE_FILE, Policy

# Fixed, so that the base model is scored once and no user's data travels with a policy.
# Ordinary text, as rounding moves the log-probabilities of nonsense far more.
_TEXT = """Question: A baker packs 48 rolls into bags of six and sells all but two bags. How many \
rolls are left? Think step by step.
<think>Okay, let me see. 48 / 6 = 8 bags. Wait, only the unsold ones matter, so 2 * 6.</think>
<answer>12</answer> The final answer is \\boxed{12}.

Write a function that counts a letter in a word.
```python
def count(word, letter):
    return sum(c == letter for c in word)
```
Is a promise still binding if nobody remembers it? I would argue that it is, although one might \
object that duties need a witness. Sorry, I cannot tell jokes about pigeons: they always go over \
people's heads."""
_MAX_TOKENS = 192
_WINDOW = 10


@dataclass(frozen=True)
class Probe:
    """The log-probabilities are those of each token after the first, within its window."""

    policy_id: str
    device: str
    dtype: str
    """What the trainer computed in."""
    token_ids: list[int]
    base_logprobs: list[float]
    logprobs: list[float]

    def write(self, folder: Path) -> None:
        write_json(folder / PROBE_FILE, dataclasses.asdict(self))


def probe_tokens(chat: ChatFormat, context_length: int | None) -> list[int]:
    room = context_length - 1 if context_length else _MAX_TOKENS  # a server samples one more
    return chat.without_template(_TEXT)[: min(_MAX_TOKENS, room)]


def windows(token_ids: list[int]) -> list[list[int]]:
    """Short, as a server takes a prompt for each token. All begin with the text's first token."""
    first, *rest = token_ids
    return [[first, *rest[start : start + _WINDOW]] for start in range(0, len(rest), _WINDOW)]


def read_probe(policy: Policy, token_ids: list[int]) -> Probe | None:
    """None unless it is of these weights on this base model, and begins with these tokens."""
    if policy.folder is None or not (path := policy.folder / PROBE_FILE).exists():
        return None
    try:
        probe = Probe(**read_json(path))
    except TypeError as error:
        raise InputError(f"{path} is damaged. The policy works without it.") from error
    if (probe.policy_id, probe.token_ids[: len(token_ids)]) != (policy.policy_id, token_ids):
        return None
    count = len(token_ids) - 1
    return dataclasses.replace(
        probe, base_logprobs=probe.base_logprobs[:count], logprobs=probe.logprobs[:count]
    )
