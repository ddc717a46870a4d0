"""`rollmill check`."""

from __future__ import annotations

import shlex
from typing import TYPE_CHECKING

from rollmill.flows.display import Block, CommandOutput, TextTable, as_text, shell_path, suggestions
from rollmill.flows.options import Command, argument, option
from rollmill.pipeline.errors import InputError, RollmillError

if TYPE_CHECKING:
    from rollmill.pipeline.store.check import CheckResult
    from rollmill.pipeline.store.repair import RepairResult

_MADE_AGAIN = "Repeat the run's command with the same --out, and it makes the lost work again."
_AFTER_A_LOSS = {
    "run": f"{_MADE_AGAIN} A round that was finished or trained on stays short of its lost "
    "groups, and an earlier policy is not evaluated again.",
    "import": "An import cannot fill gaps: import the file again, into a new folder.",
    "curate": "A curation cannot fill gaps: curate the parents again, into a new folder.",
}


class DamageFoundError(RollmillError):
    def __init__(self, message: str, output: CommandOutput) -> None:
        super().__init__(message, as_text(output.blocks))
        self.figures = output.figures


class CheckCommand(Command):
    """Verify a run's files, groups, ids and policies, and repair it."""

    command = "check"
    examples = ("runs/first", "runs/first --repair", "s3://BUCKET/first --json")
    has_json = True

    run: str = argument("RUN", "a run folder, even one in progress, a mirror or a dataset")
    repair: bool = option(
        "fetch damaged files from the run's mirror, or else set them aside in RUN/damaged",
        default=False,
    )
    mirror: str | None = option("repair from here (default: the run's own)", "URL")
    without_mirror: bool = option("repair though the mirror is out of reach", default=False)

    def execute(self) -> CommandOutput:
        from rollmill.pipeline.store.check import check, run_to_check
        from rollmill.pipeline.store.folder import RunFolder
        from rollmill.pipeline.store.repair import RepairResult, repair

        if bool(self.mirror) + self.without_mirror > (1 if self.repair else 0):
            raise InputError("Give either --mirror or --without-mirror, and only with --repair.")
        source = run_to_check(self.run)
        if not self.repair:
            done = RepairResult(found := check(source), found)
        elif isinstance(source, RunFolder):
            done = repair(source, self.mirror, use_mirror=not self.without_mirror)
        else:
            raise InputError(
                f"--repair mends a folder. Resume with --mirror {self.run} to get one."
            )

        name = (
            shell_path(source.path) if isinstance(source, RunFolder) else shlex.quote(source.path)
        )
        output = _summary(done, name, can_repair=isinstance(source, RunFolder) and not self.repair)
        if done.after.problems:
            rest = " That cannot be made again: put a copy back." * self.repair
            raise DamageFoundError(f"{name} is damaged.{rest}", output)
        return output


def _summary(done: RepairResult, name: str, *, can_repair: bool) -> CommandOutput:
    from rollmill.schemas.tables import SCHEMAS

    found = done.after
    rows = dict.fromkeys(SCHEMAS, 0)
    for file, entry in found.valid.items():
        rows[file.partition("/")[0]] += entry["rows"]
    blocks = _repair_blocks(done, name) if done.actions else []
    if found.problems:
        blocks.append(TextTable(["file", "problem"], list(found.problems.items())))
        if can_repair:
            blocks += ["To mend it:", suggestions([f"check {name} --repair"])]
    else:
        counts = {"files": len(found.valid), **rows, "policies": found.policies}
        listed = ", ".join(f"{what} {count:,}" for what, count in counts.items() if count)
        blocks.append(f"{name} is sound: {listed or 'nothing is sealed yet'}.")
    figures = {
        "ok": not found.problems,
        "problems": [{"file": file, "problem": own} for file, own in found.problems.items()],
        "repairs": [{"file": file, "action": own} for file, own in done.actions.items()],
        "files": len(found.valid),
        "rows": rows,
        "policies": found.policies,
        "lost_tasks": found.lost_tasks,
        "has_unsealed_rows": found.has_unsealed_rows,
    }
    return CommandOutput([*blocks, *_notes(found)], figures)


def _repair_blocks(done: RepairResult, name: str) -> list[Block]:
    from rollmill.pipeline.store.repair import FETCHED, LISTED

    problems = done.before.problems
    rows = [[file, problems.get(file, ""), action] for file, action in done.actions.items()]
    blocks: list[Block] = [TextTable(["file", "problem", "repair"], rows)]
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
