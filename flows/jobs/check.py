"""`rollmill check`."""

import shlex
from pathlib import Path

from rollmill.flows.display import Block, Commands, Table, as_text
from rollmill.flows.jobs.outcome import Outcome
from rollmill.flows.typed import program, shown
from rollmill.pipeline.errors import InputError, RollmillError
from rollmill.pipeline.store.check import CheckResult, check, run_to_check
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.repair import FETCHED, LISTED, RepairResult
from rollmill.pipeline.store.repair import repair as repair_folder
from rollmill.schemas.tables import SCHEMAS

_MADE_AGAIN = "Repeat the run's command with the same --out, and it makes the lost work again."
_AFTER_A_LOSS = {
    "run": f"{_MADE_AGAIN} A round that was finished or trained on stays short of its lost "
    "groups, and an earlier policy is not evaluated again.",
    "import": "An import cannot fill gaps: import the file again, into a new folder.",
    "curate": "A curation cannot fill gaps: curate the parents again, into a new folder.",
}


class DamageFoundError(RollmillError):
    def __init__(self, message: str, outcome: Outcome) -> None:
        super().__init__(message, as_text(outcome.blocks))
        self.figures = outcome.figures


def job(
    run: str | Path,
    *,
    repair: bool = False,
    mirror: str | None = None,
    without_mirror: bool = False,
) -> Outcome:
    """Verifies a run, and raises an error with the `figures` if it is damaged in the end.

    `repair` fetches damaged files from `mirror`, or from the run's own, or else sets them aside.
    """
    if (mirror or without_mirror) and not (repair and not (mirror and without_mirror)):
        raise InputError("Give either --mirror or --without-mirror, and only with --repair.")
    source = run_to_check(str(run))
    if not repair:
        done = RepairResult(found := check(source), found)
    elif isinstance(source, RunFolder):
        done = repair_folder(source, mirror, use_mirror=not without_mirror)
    else:
        raise InputError(f"--repair mends a folder. Resume with --mirror {run} to get one.")

    found = done.after
    name = shown(source.path) if isinstance(source, RunFolder) else shlex.quote(source.path)
    rows = dict.fromkeys(SCHEMAS, 0)
    for file, entry in found.sound.items():
        rows[file.partition("/")[0]] += entry["rows"]
    blocks = _repair_blocks(done, name) if done.actions else []
    if found.problems:
        blocks.append(Table(["file", "problem"], list(found.problems.items())))
        if isinstance(source, RunFolder) and not repair:
            blocks += ["To mend it:", Commands([f"{program()} check {name} --repair"])]
    else:
        counts = {"files": len(found.sound), **rows, "policies": found.policies}
        listed = ", ".join(f"{what} {count:,}" for what, count in counts.items() if count)
        blocks.append(f"{name} is sound: {listed or 'nothing is sealed yet'}.")
    figures = {
        "ok": not found.problems,
        "problems": [{"file": file, "problem": own} for file, own in found.problems.items()],
        "repairs": [{"file": file, "action": own} for file, own in done.actions.items()],
        "files": len(found.sound),
        "rows": rows,
        "policies": found.policies,
        "lost_tasks": found.lost_tasks,
        "has_unsealed_rows": found.has_unsealed_rows,
    }
    outcome = Outcome([*blocks, *_notes(found)], figures)
    if found.problems:
        rest = " That cannot be made again: put a copy back." * repair
        raise DamageFoundError(f"{name} is damaged.{rest}", outcome)
    return outcome


def _repair_blocks(done: RepairResult, name: str) -> list[Block]:
    problems = done.before.problems
    rows = [[file, problems.get(file, ""), action] for file, action in done.actions.items()]
    blocks: list[Block] = [Table(["file", "problem", "repair"], rows)]
    if any(own not in (FETCHED, LISTED) for file, own in done.actions.items() if "/" in file):
        command = (done.after.description or {}).get("command", "")
        advice = _AFTER_A_LOSS.get(command, _MADE_AGAIN)
        blocks.append(f"Nothing was deleted: what was set aside is in {name}/damaged. {advice}")
    return blocks


def _notes(found: CheckResult) -> list[Block]:
    notes: list[Block] = []
    if found.has_unsealed_rows:
        notes.append("The run is in progress, or was killed. Resuming seals its journal.")
    if found.lost_tasks and not found.problems:
        notes.append(
            f"{found.lost_tasks:,} tasks have rows, but none in `tasks`, which `rescore` needs. "
            "Resuming makes those again that the environment can."
        )
    return notes
