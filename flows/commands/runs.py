"""`rollmill runs`."""

from __future__ import annotations

from dataclasses import asdict
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

from rollmill.flows.display import Block, CommandOutput, TextTable, shell_path, suggestions
from rollmill.flows.options import Command, argument
from rollmill.flows.summaries import money
from rollmill.pipeline.text import shortened

if TYPE_CHECKING:
    from rollmill.pipeline.datasets.listing import ListedRun

_HEADER = ("run", "state", "command", "rows", "kept", "MB", "tokens", "cost", "updated")
_NOTE_WIDTH = 300


class RunsCommand(Command):
    """List the runs under a folder, with their state, size and cost."""

    command = "runs"
    examples = ("", "/data/experiments --json")
    has_json = True

    folder: str = argument("[FOLDER]", "searched at any depth (default: runs)", default="runs")

    def execute(self) -> CommandOutput:
        from rollmill.pipeline.datasets.listing import list_runs

        is_first_use = self.folder == "runs" and not Path("runs").exists()
        runs = [] if is_first_use else list_runs(self.folder)
        dollars = sum(run.dollars or 0 for run in runs)
        figures = {"runs": [asdict(run) for run in runs], "dollars": dollars}
        if not runs:
            start = suggestions(["init first"])
            return CommandOutput(
                [f"There is no run under {self.folder}. To begin:", start], figures
            )
        total = (
            f"{len(runs):,} run{'s' * (len(runs) > 1)}, {_megabytes(sum(r.bytes for r in runs))} MB"
        )
        total += f", {money(dollars)}." if dollars else "."
        if any(run.tokens and not run.dollars for run in runs):
            total += " A run without a cost has no policy.price or budget.dollars_per_hour."
        notes = [
            f"{shell_path(Path(run.path))}: {shortened(' '.join(run.note.split()), _NOTE_WIDTH)}"
            for run in runs
            if run.note
        ]
        blocks: list[Block] = [TextTable(_HEADER, [_row(run) for run in runs])]
        return CommandOutput([*blocks, *["\n".join(notes)] * bool(notes), total], figures)


def _row(run: ListedRun) -> list[str]:
    rows = run.rollouts or run.evals
    return [
        shell_path(Path(run.path)),
        run.state,
        f"{run.command or ''} {Path(run.recipe or '').name if run.command != 'curate' else ''}",
        "" if rows is None or run.command == "train" else f"{rows:,}",
        f"{run.kept:,}" if run.rollouts else "",
        _megabytes(run.bytes),
        f"{run.tokens:,}" if run.tokens else "",
        money(run.dollars) if run.dollars else "",
        f"{datetime.fromisoformat(run.updated_at).astimezone():%Y-%m-%d %H:%M}",
    ]


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f}"
