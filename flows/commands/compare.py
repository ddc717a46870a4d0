"""`rollmill compare`."""

import json
import shlex
from os.path import commonprefix
from typing import Any

from rollmill.flows.display import Block, CommandOutput, TextTable, suggestions
from rollmill.flows.options import Command, argument, option
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.text import shortened

Figures = dict[str, Any]
_PROMPT_WIDTH, _ANSWER_WIDTH = 50, 32
_VERDICTS = {
    "better": "B is better than A.",
    "worse": "B is worse than A.",
    "not distinguishable": "These tasks do not tell the two apart.",
}


class CompareCommand(Command):
    """Compare two runs task by task: their scores, or else their answers."""

    command = "compare"
    examples = ("runs/old runs/new", "runs/old runs/new --on rollouts --show 100 --json")
    has_json = True

    a: str = argument("A", "the baseline: a run folder, or hf://datasets/OWNER/NAME")
    b: str = argument("B", "the run to compare with it")
    on: str | None = option(
        "the rows to compare (default: the newest evaluations if both runs have one)",
        choices=("rollouts", "evals"),
    )
    show: int = option("list the N tasks that changed most", "N", default=10)

    def __post_init__(self) -> None:
        if not isinstance(self.show, int) or self.show < 0:
            raise InputError(f"--show is a number from 0 up, not {self.show!r}.")

    def execute(self) -> CommandOutput:
        from rollmill.pipeline.datasets.compare import compare
        from rollmill.pipeline.store.sources import open_sources

        first, second = open_sources([self.a, self.b])
        figures = compare(first, second, self.on, self.show)
        sides = [_side("A", self.a, figures["a"]), _side("B", self.b, figures["b"])]
        paired = f"{figures['tasks']:,} tasks are in both, paired by {figures['paired_by']}."
        blocks: list[Block] = ["\n".join([*sides, paired])]
        blocks += _scores(figures) if figures["compared"] == "scores" else _answers(figures)
        for task in figures["changed"][:1]:
            ids = ((self.a, task["rollout_a"]), (self.b, task["rollout_b"]))
            commands = [f"show {shlex.join(own)}" for own in ids]
            blocks += ["To read the first of these whole:", suggestions(commands)]
        return CommandOutput(blocks, figures)


def _side(letter: str, name: str, side: Figures) -> str:
    text = (
        f"{letter}: the {'newest evaluation' if side['table'] == 'evals' else 'rollouts'} of {name}"
    )
    if len(versions := side["versions"]) > 1:
        text += f", by its policies {versions[0]} to {versions[-1]} together"
    if unpaired := side["unpaired"]:
        text += f"; {unpaired:,} of its tasks have no counterpart"
    return text + "."


def _scores(figures: Figures) -> list[Block]:
    same = figures["tasks"] - figures["better"] - figures["worse"]
    summary = (
        "The mean score goes from {score_a:.3f} to {score_b:.3f}: {difference:+.3f}, with a 95% "
        "interval of {low:+.3f} to {high:+.3f} (p = {p_value:.2g}).\n"
        "{better:,} tasks are better, {worse:,} worse and {same:,} the same. {words}"
    ).format(**figures, same=same, words=_VERDICTS[figures["verdict"]])
    rows = [
        [f"{own['a']:.2f}", f"{own['b']:.2f}", f"{own['change']:+.2f}", _prompt(own, 80)]
        for own in figures["changed"]
    ]
    return [summary, *[TextTable(["A", "B", "change", "prompt"], rows)] * bool(rows)]


def _answers(figures: Figures) -> list[Block]:
    parts = [
        [
            *(own["part"], f"{own['tasks']:,}", f"{own['differ']:,}", f"{own['share']:.1%}"),
            f"{own['low']:.1%} to {own['high']:.1%}",
        ]
        for own in figures["parts"]
    ]
    rows = [
        [_prompt(own, _PROMPT_WIDTH), own["part"], *_where_they_part(own["a"], own["b"])]
        for own in figures["changed"]
    ]
    return [
        f"They have no scores to compare. The answers differ in {figures['differ']:,} tasks.",
        TextTable(["part", "tasks", "differ", "share", "95% interval"], parts),
        *[TextTable(["prompt", "part", "A", "B"], rows)] * bool(rows),
    ]


def _prompt(task: Figures, width: int) -> str:
    """Both ends, since a template's words may stand at either."""
    text = " ".join((task["prompt"] or "").split())
    return text if len(text) <= width else f"{text[: width // 3]}…{text[width // 3 + 1 - width :]}"


def _where_they_part(*values: Any) -> list[str]:
    texts = [own if isinstance(own, str) else json.dumps(own, ensure_ascii=False) for own in values]
    texts = [" ".join(own.split()) for own in texts]
    alike = len(commonprefix(texts))  # noqa: RUF071
    start = alike - _ANSWER_WIDTH // 4 if alike > _ANSWER_WIDTH // 2 else 0
    return [shortened("…" * bool(start) + own[start:], _ANSWER_WIDTH) for own in texts]
