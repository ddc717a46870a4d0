"""CPU time of everything that scans a reply, on a looping model's output at two lengths.

python benchmarks/matching.py [--length 20000]

The second length is ten times the first, so a ratio of 10 is linear and 100 is quadratic.
"""

import argparse
import gc
import time
from collections.abc import Callable, Iterator
from contextlib import suppress

import polars as pl

from rollmill.pipeline.datasets.curate.steps import repeated_share
from rollmill.pipeline.datasets.export import replies
from rollmill.pipeline.datasets.importer.conversations import parse_chat_text
from rollmill.pipeline.engines.openai import response
from rollmill.pipeline.envs.humor import is_same, similarity
from rollmill.pipeline.envs.infinite_math import environment, stories
from rollmill.pipeline.envs.letter_counting import (
    FormatError,
    answer_text,
    parse_counts,
)
from rollmill.pipeline.scoring.code.comparison import same_json, same_output
from rollmill.pipeline.scoring.code.extraction import last_program
from rollmill.pipeline.scoring.judges import pairwise, rubric
from rollmill.pipeline.scoring.judges.client import UnreadableError
from rollmill.pipeline.scoring.judges.prompts import delimited
from rollmill.pipeline.scoring.judges.verdict_parser import VerdictParser
from rollmill.pipeline.scoring.math.answer_form import is_worked_out
from rollmill.pipeline.scoring.math.extraction import final_answer, gold_answer
from rollmill.pipeline.scoring.math.verifier import MathVerifier
from rollmill.pipeline.scoring.verdict import Reply, after_thinking
from rollmill.pipeline.text import printable

# What opens the reply, and what is then repeated.
LOOPS = [
    *(("", unit) for unit in ("<think>", "</think>", "<answer>", "<answer>1</answer>", "a", "a ")),
    *(("", unit) for unit in ("\\boxed{", "\\boxed{1}", "\\boxed{A} or ", "\\boxed ", "\\boxed$")),
    *(("", unit) for unit in ("wit: \\boxed{1}\n", "```", "```\n", "```python\n", "~", "#", "*")),
    *(("", unit) for unit in (" ", "\n", "1", "1,000", "1.", "A:\n", "answer is ", "[", "$", "\\")),
    *(("\\boxed{", unit) for unit in ("{", "1", " ", "\\frac{", "{}")),
    *(("The answer is ", unit) for unit in (" ", "$$", "\\[", "1", "thus ", ".")),
    ("<think>", " "),
    ("<answer>", " "),
    ("```py", "3."),
    ("```python\n", "x``` `\n"),
    ("", "<|im_start|>user\n"),
    ("<|im_start|>assistant\n", "<|im_end|>"),
    ("<|im_start|>assistant\n", "<|im_end|>\n"),
    ("e", "\u0315\u0300"),  # combining marks, out of their canonical order
]
ENDINGS = ("x", "}")

_CRITERIA = [rubric.Criterion(name="wit", question="Is it witty?")]
_VERIFIER = MathVerifier()
MATCHERS: dict[str, Callable[[str], object]] = {
    "thinking": after_thinking,
    "letter counting": lambda text: parse_counts(answer_text(text, thinking_required=False)),
    "math: the reply's answer": final_answer,
    "math: a solution's answer": gold_answer,
    "math: the whole verifier": lambda text: _VERIFIER.check(text, ["18"]),
    "math: shaping": lambda text: (environment._has_thought(text), is_worked_out(text, "18")),
    "math: a story's numbers": lambda text: stories._gives_away("2 + 3", text, "5"),
    "code: the program": last_program,
    "code: its output": lambda text: (same_output(text, "1.5", 0), same_json(text, "1.5", 0)),
    "judge: delimiting": lambda text: delimited({"answer": text}, rubric.MARK),
    "judge: a verdict": lambda text: VerdictParser(pairwise._LETTER, [text]).verdict(Reply(text)),
    "judge: a rubric": lambda text: rubric._read_all(
        _CRITERIA, VerdictParser(rubric.MARK, [text]), Reply(text)
    ),
    "humor: likeness": lambda text: (is_same(text, "A joke."), similarity(text, "A joke.")),
    "a server's reply": lambda text: response._sample({"message": {"content": text}}, "", True),
    "import: template marks": parse_chat_text,
    "export: stripping thinking": lambda text: replies.strip_thinking(
        pl.DataFrame({"completion": [text]})
    ),
    "curate: looping": lambda text: repeated_share(pl.Series([text]), 20),
    "showing text": printable,
}
_SHORTEST_SAMPLE_S = 0.002
_NEGLIGIBLE_S = 0.001


def looping(opening: str, unit: str, length: int) -> Iterator[str]:
    return (opening + unit * (length // len(unit)) + ending for ending in ENDINGS)


def match(matcher: Callable[[str], object], text: str) -> None:
    with suppress(FormatError, UnreadableError):
        matcher(text)


def cpu_seconds(matcher: Callable[[str], object], text: str) -> float:
    calls, started = 0, time.process_time()
    while (spent := time.process_time() - started) < _SHORTEST_SAMPLE_S or not calls:
        match(matcher, text)
        calls += 1
    return spent / calls


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=20_000, help="the shorter, in characters")
    length = parser.parse_args().length
    gc.freeze()  # The imported libraries' objects are no part of the matchers' work.
    print(f"| Matcher | Slowest loop | ms at {length:,} | ms at {10 * length:,} | Worst ratio |")
    print("|---|---|--:|--:|--:|")
    for name, matcher in MATCHERS.items():
        pairs = (
            (texts, loop)
            for loop in LOOPS
            for texts in zip(looping(*loop, length), looping(*loop, 10 * length), strict=True)
        )
        timings = [(*_timed(matcher, *texts), loop) for texts, loop in pairs]
        long, short, loop = max(timings)
        ratio = max((b / a for b, a, _ in timings if b > _NEGLIGIBLE_S), default=long / short)
        print(f"| {name} | {loop!a} | {short * 1e3:.1f} | {long * 1e3:.1f} | {ratio:.1f} |")
    _VERIFIER.close()


def _timed(matcher: Callable[[str], object], short: str, long: str) -> tuple[float, float]:
    """What looks worse than linear is measured twice more, and each length's least time counts."""
    seconds = cpu_seconds(matcher, long), cpu_seconds(matcher, short)
    for _ in range(2):
        if seconds[0] > 12 * seconds[1]:
            again = cpu_seconds(matcher, long), cpu_seconds(matcher, short)
            seconds = min(seconds[0], again[0]), min(seconds[1], again[1])
    return seconds


if __name__ == "__main__":
    main()
