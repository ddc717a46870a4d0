"""`rollmill show`. All stored text is indented or in a cell, so none can pass for a heading."""

import itertools
import shlex
from collections.abc import Iterator
from dataclasses import asdict
from operator import itemgetter
from typing import Any

from rollmill.flows.display import Block, CommandOutput, TextTable, suggestions
from rollmill.flows.options import Command, argument
from rollmill.flows.summaries import money
from rollmill.pipeline.text import shortened

Row = dict[str, Any]


class ShowCommand(Command):
    """Print one rollout: its conversation, tools, verdict and usage."""

    command = "show"
    examples = ("runs/first", "runs/first 00000012-3", "runs/first 00000012-3 --json")
    has_json = True

    run: str = argument("RUN", "a run folder, even one in progress, or a published dataset")
    rollout_id: str | None = argument(
        "[ROLLOUT_ID]",
        "a rollout's or an evaluation's, or a part that only one id has (default: the newest)",
        default=None,
    )

    def execute(self) -> CommandOutput:
        from rollmill.pipeline.datasets.show import LIST_IDS, find_rollout
        from rollmill.pipeline.datasets.trace import ancestors
        from rollmill.pipeline.store.sources import open_source

        row = find_rollout(self.run, None if self.rollout_id is None else str(self.rollout_id))
        facts = [[name, str(value)] for name, value in _facts(row).items() if value]
        blocks: list[Block] = [
            *_conversation(row),
            TextTable(["rollout", row["rollout_id"]], facts),
        ]
        earlier = [asdict(own) for own in ancestors(open_source(self.run), row["rollout_id"])]
        if earlier:
            blocks.append(TextTable(["made from", "row", "reply"], list(map(_ancestor, earlier))))
            row |= {"ancestors": earlier}
        if self.rollout_id is None:
            ids = LIST_IDS.replace("rollouts", "evals") if row["eval_id"] else LIST_IDS
            listing = f"query {shlex.quote(self.run)} '{ids}'"
            blocks += ["This is the newest rollout. For the others' ids:", suggestions([listing])]
        return CommandOutput(blocks, row)


def _conversation(row: Row) -> Iterator[str]:
    from rollmill.pipeline.datasets.passages import passages, tool_lines

    if tools := tool_lines(row["tools"]):
        yield _titled("tools offered", "\n".join(tools))
    for message in row["prompt"]:
        yield _titled(f"{message['role']} (prompt)", message["content"] or "")
    notes, turn = _turn_notes(row), 0
    for passage in passages((row["messages"] or [])[len(row["prompt"]) :]):
        if passage.turn > turn:
            turn = passage.turn
            yield f"--- turn {turn}{notes.get(turn, '')} ---"
        yield _titled(passage.label, passage.text)
    if row["error"]:
        yield _titled(row["status"], row["error"])


def _ancestor(own: Row) -> list[str]:
    if own["rollout_id"] is None:
        return [own["source"], f"row {own['row_number']:,}", ""]
    reply = (own["completion"] or "") if own["folder"] else "(its run was not found)"
    return [own["source"], own["rollout_id"], shortened(" ".join(reply.split()), 60)]


def _titled(title: str, text: str) -> str:
    lines = (f"    {line}" if line else "" for line in (text or "(empty)").split("\n"))
    return "\n".join([f"{' '.join(title.split())}:", *lines])


def _turn_notes(row: Row) -> dict[int, str]:
    """A turn is the sampled segments between two of the environment's."""
    stretches = itertools.groupby(row["segments"] or (), itemgetter("origin"))
    turns = [list(segments) for origin, segments in stretches if origin == "sampled"]
    notes = {}
    for turn, segments in enumerate(turns, 1):
        lengths = [segment["length"] for segment in segments]
        tokens = None if None in lengths else f"{sum(lengths):,} tokens"
        note = _listed(tokens, _versions(segments[0]["version"], segments[-1]["version"]))
        notes[turn] = note and f": {note}"
    return notes


def _facts(row: Row) -> dict[str, str | None]:
    def known(template: str, column: str) -> str | None:
        return None if row[column] is None else template.format(row[column])

    verdict = {True: "right", False: "wrong", None: None}[row["correct"]]
    marks = "kept" if row["kept"] else known("dropped: {}", "drop_reason")
    calls = f"{row['tool_call_count']:,}, of which {row['tool_error_count']:,} failed"
    return {
        "task": _listed(row["env"], row["task_id"], known("level {}", "level")),
        "from": _listed(
            known("evaluation {}", "eval_id") or row["source"],
            f"round {row['round']}",
            f"sample {row['sample_index'] + 1} of {row['group_size']}",
        ),
        "policy": _listed(
            row["model"], row["engine"], _versions(row["version_start"], row["version_end"])
        ),
        "turns": known("{:,}", "turns"),
        "tool calls": calls if row["tools"] or row["tool_call_count"] else None,
        "stop reason": _listed(
            row["stop_reason"], "the last reply was cut off" * (row["finish_reason"] == "length")
        ),
        "usage": _listed(
            known("{:,} prompt tokens", "prompt_tokens"),
            known("{:,} sampled tokens", "completion_tokens"),
            known("{:.2f} s", "latency_s"),
            money(row["cost_usd"]) if row["cost_usd"] else None,
        ),
        "right answer": row["answer"],
        "given answer": row["given_answer"],
        "format error": row["format_error"],
        "verdict": _listed(
            verdict, known("score {:.4g}", "score"), known("reward {:.4g}", "reward")
        )
        if row["status"] == "ok"
        else f"none ({row['status']})",
        "reward parts": None if row["reward_parts"] == "{}" else row["reward_parts"],
        "filter": known("removed by curation: {}", "drop_reason") if row["removed"] else marks,
    }


def _versions(first: int | None, last: int | None) -> str | None:
    if first is None:
        return None
    return f"version {first}" if last in (first, None) else f"versions {first} to {last}"


def _listed(*texts: str | None) -> str:
    return ", ".join(filter(None, texts))
