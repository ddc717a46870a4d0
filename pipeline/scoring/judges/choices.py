"""Reads a verdict from the probabilities of the first token of a judge's reply."""

import json
import math
from collections.abc import Mapping, Sequence

from rollmill.pipeline.scoring.judges.client import UnreadableError
from rollmill.pipeline.scoring.verdict import Reply
from rollmill.pipeline.text import storable

TOP_TOKENS = 20
"""The most that OpenAI and vLLM list."""
HIGHEST_MARK = 9
"""Most tokenizers split 10, whose first token is then the mark 1."""

_LEAST_MASS = 0.25  # a 135M judge may give its marks under half, and an essay gives them none
_NEGLIGIBLE = 0.01
_ROUNDING = 1e-5
_LEAST_PROBABILITY = 1e-30
# A space, SentencePiece's and byte-level BPE's signs for one, and markup that joins a token.
_DECORATION = " \t\n▁Ġ*_`\"'$([{}]).:,"


def stored_reply(top_logprobs: Sequence[tuple[str, float]]) -> str:
    """JSON of each token's probability. It stands for the reply, so a resume needs no more."""
    tokens: dict[str, float] = {}
    for token, logprob in sorted(top_logprobs, key=lambda entry: -entry[1]):
        tokens[token] = tokens.get(token, 0.0) + math.exp(min(logprob, 0.0))
    return storable(json.dumps(_rounded(tokens), ensure_ascii=False))


def read_choices(choices: Sequence[str], reply: Reply) -> dict[str, float]:
    """Each choice's share of the probability that they have together, over all spellings."""
    tokens: dict[str, float] = json.loads(reply.text)
    found = {
        choice: math.fsum(p for token, p in tokens.items() if _spells(token, choice))
        for choice in choices
    }
    if (mass := math.fsum(found.values())) < _LEAST_MASS:
        likeliest = f", and most to {max(tokens, key=tokens.__getitem__)!r:.40}" if tokens else ""
        raise UnreadableError(f"the judge gave {mass:.0%} to {', '.join(choices)}{likeliest}")
    # An unlisted choice gets the most that it can have, so that no preference is overstated.
    unlisted = [choice for choice in choices if not found[choice]]
    rest = max(1 - math.fsum(tokens.values()), _ROUNDING)
    for choice in unlisted:
        found[choice] = max(min(*tokens.values(), rest / len(unlisted)), _LEAST_PROBABILITY)
    total = math.fsum(found.values())
    return _rounded({choice: p / total for choice, p in found.items()})


def marks_to(top: int) -> tuple[str, ...]:
    return tuple(map(str, range(top + 1)))


def expected_value(shares: Mapping[str, float], values: Mapping[str, float] | None = None) -> float:
    """Of marks, unless the choices have `values`.

    A judge that is sure gives a whole mark. Else equal answers would differ in the sixth decimal,
    and their group would be trained on that.
    """
    likely = {choice: p for choice, p in shares.items() if p >= _NEGLIGIBLE}
    total = sum(p * (values[choice] if values else int(choice)) for choice, p in likely.items())
    return round(total / sum(likely.values()), 4)


def _spells(token: str, choice: str) -> bool:
    """A letter keeps its case, since `a` also begins a sentence that gives no verdict."""
    bare = token.strip(_DECORATION)
    return bare == choice or (len(choice) > 1 and bare.casefold() == choice.casefold())


def _rounded(probabilities: Mapping[str, float]) -> dict[str, float]:
    return {name: float(f"{p:.6g}") for name, p in probabilities.items()}
