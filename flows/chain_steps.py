"""Runs a chain's steps in order. Each is the command of its kind, in the chain's folder."""

import logging
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import polars as pl
from pydantic import TypeAdapter, ValidationError

from rollmill.flows.commands.curate import CurateCommand
from rollmill.flows.commands.export import ExportCommand
from rollmill.flows.commands.generate import GenerateCommand
from rollmill.flows.display import Block, CommandOutput, TextTable, shell_path, suggestions
from rollmill.flows.options import options_of
from rollmill.flows.summaries import money
from rollmill.pipeline.datasets.curate.curate import OtherCurationError
from rollmill.pipeline.durable import remove
from rollmill.pipeline.errors import InputError, RollmillError
from rollmill.pipeline.paths import expanded
from rollmill.pipeline.recipe.chain import BUDGET_UNITS, Chain, ChainStep, read_chain
from rollmill.pipeline.recipe.files import Tree, with_fields
from rollmill.pipeline.recipe.schema import BudgetSettings
from rollmill.pipeline.rollouts.budget import Usage
from rollmill.pipeline.run.chain.checks import ChainChecks
from rollmill.pipeline.run.chain.folder import ChainFolder, write_recipe
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.run_settings import with_absolute_paths
from rollmill.pipeline.store.sources import scan_table
from rollmill.pipeline.training.selection import CHOSEN

log = logging.getLogger(__name__)

_LEAST = {"tokens": 1, "dollars": 1e-12, "hours": 1e-12}  # a limit of 0 would be none


class StepHooks:
    """A Prefect flow overrides these, to show each step as a task."""

    def on_locked(self, folder: Path) -> None:
        pass

    def run_step(self, name: str, step: Callable[[], CommandOutput]) -> CommandOutput:
        return step()


@dataclass(frozen=True)
class ChainPlan:
    """A chain that has passed its checks."""

    chain: Chain
    folder: ChainFolder
    state: Tree
    own_budgets: dict[str, BudgetSettings]


def plan_chain(
    given: str | Tree, flags: Tree, folder: ChainFolder, *, small: bool, is_quick: bool
) -> ChainPlan:
    """Nothing is written, and nothing is paid for."""
    stored = folder.state()
    flags = stored["flags"] | {name: with_absolute_paths(name, own) for name, own in flags.items()}
    small = small or stored["small"]
    chain = read_chain(given, flags)
    chain = replace(chain, steps=[_with_source(step, folder) for step in chain.steps])
    budgets, exports = {}, list[str]()
    with tempfile.TemporaryDirectory(prefix="rollmill-") as scratch:
        checks = ChainChecks(folder, Path(scratch), is_quick=is_quick)
        for step in chain.steps:
            with _naming(step):
                if step.kind == "export":
                    export = _export_command(step, folder)
                    name = _exported_name(export, folder)
                    if name in exports:
                        raise InputError(f"An earlier step writes {export.out} too.")
                    is_own = export.overwrite or name in stored["exports"]
                    checks.export(step, Path(export.out), export.options(), overwrite=is_own)
                    exports.append(name)
                elif step.kind == "curate":
                    checks.curate(step)
                else:
                    budgets[step.name] = checks.generate(step, small=small).budget
    exports = list(dict.fromkeys([*stored["exports"], *exports]))
    return ChainPlan(chain, folder, {"small": small, "flags": flags, "exports": exports}, budgets)


def run_chain(plan: ChainPlan, hooks: StepHooks) -> CommandOutput:
    """A step that is short of some rows holds up no other: the next start makes only those."""
    done: dict[str, CommandOutput] = {}
    shortfalls: list[str] = []
    with plan.folder.locked():
        plan.folder.save(plan.state)
        hooks.on_locked(plan.folder.path)
        for number, step in enumerate(plan.chain.steps, 1):
            is_new = step.kind == "generate" and not plan.folder.run(step.name).is_run()
            if is_new and (spent := _budget_spent(plan, step)):
                shortfalls.append(spent)
                break
            log.info("Step %d of %d: %s", number, len(plan.chain.steps), step.name)
            with _naming(step):
                output = done[step.name] = hooks.run_step(step.name, partial(_run, plan, step))
            if output.figures.get("budget_spent"):
                shortfalls.append(
                    _budget_spent(plan, step) or f"Step {step.name}: {output.shortfall}"
                )
                break
            if output.shortfall:
                shortfalls.append(f"Step {step.name}: {output.shortfall}")
                if not _passed_rows(plan.folder.run(step.name)):
                    break
        return replace(_summary(plan, done), shortfall="\n".join(shortfalls) or None)


def _run(plan: ChainPlan, step: ChainStep) -> CommandOutput:
    if step.kind == "export":
        return replace(_export_command(step, plan.folder), overwrite=True).execute()
    recipe, out = write_recipe(step, plan.folder.path), plan.folder.run(step.name).path
    if step.kind == "generate":
        flags = step.flags | _limits(plan, step)
        return GenerateCommand.parse(
            recipe, set=flags, small=plan.state["small"], out=out
        ).execute()
    curate = CurateCommand.parse(plan.folder.run(str(step.source)).path, recipe=recipe, out=out)
    try:
        return curate.execute()
    except OtherCurationError:  # its source has grown. It holds only copies, so nothing is lost
        remove(out)
        return curate.execute()


def _limits(plan: ChainPlan, step: ChainStep) -> Tree:
    """A step may spend what the others have left."""
    others = plan.folder.committed(without=step.name) if plan.chain.budget else Usage()
    limits = {}
    for unit in BUDGET_UNITS:
        most = getattr(plan.own_budgets[step.name], unit)
        if total := plan.chain.budget.get(unit):
            left = max(float(total) - getattr(others, unit), _LEAST[unit])
            most = min(most or left, int(left) if unit == "tokens" else left)
        limits[f"budget.{unit}"] = most
    return limits


def _budget_spent(plan: ChainPlan, step: ChainStep) -> str | None:
    spent = plan.folder.spent().values() if plan.chain.budget else ()
    for unit, most in plan.chain.budget.items():
        if (used := sum(getattr(own, unit) for own in spent)) >= float(most):
            shown = ",.0f" if unit == "tokens" else ",.4g"
            return (
                f"The chain's budget of {float(most):{shown}} {unit} is spent ({used:{shown}}), at "
                f"the step {step.name}. The same --out with a higher --budget-{unit} goes on."
            )
    return None


def _with_source(step: ChainStep, folder: ChainFolder) -> ChainStep:
    if step.kind != "generate" or step.source is None:
        return step
    source = {"env.tasks.path": str(folder.run(step.source).path)}
    return replace(step, settings=with_fields(step.settings, source))


def _export_command(step: ChainStep, folder: ChainFolder) -> ExportCommand:
    options: Tree = {"format": "table", "out": f"{step.name}.parquet"}
    options |= {str(key).replace("-", "_"): value for key, value in step.settings.items()}
    for own in (own for own in options_of(ExportCommand) if own.name in options):
        try:
            TypeAdapter(own.parameter().annotation).validate_python(options[own.name], strict=True)
        except ValidationError as error:
            fault = error.errors()[0]
            raise InputError(f"{own.name}: {fault['msg']}, not {fault['input']!r:.60}.") from None
    options["out"] = str(folder.path / expanded(options["out"]))
    return ExportCommand.parse(folder.run(str(step.source)).path, **options)


def _exported_name(export: ExportCommand, folder: ChainFolder) -> str:
    """It stays true when the folder moves."""
    file = Path(export.out)
    return str(file.relative_to(folder.path) if file.is_relative_to(folder.path) else file)


@contextmanager
def _naming(step: ChainStep) -> Iterator[None]:
    try:
        yield
    except RollmillError as error:
        error.args = (f"Step {step.name}: {error}",)
        raise


def _summary(plan: ChainPlan, done: dict[str, CommandOutput]) -> CommandOutput:
    spent, steps = plan.folder.spent(), {}
    for step in plan.chain.steps:
        output, run, rows = done.get(step.name), plan.folder.run(step.name), None
        if step.kind == "export":
            rows = output and sum(output.figures["rows"].values())
        elif run.is_run():
            rows = _passed_rows(run)
        usage = spent.get(step.name, Usage())
        steps[step.name] = {
            "state": "waiting" if output is None else "short" if output.shortfall else "done",
            "rows": rows,
            "tokens": round(usage.tokens),
            "dollars": usage.dollars,
            "out": output and str(output.out),
        }
    totals = {unit: sum(getattr(own, unit) for own in spent.values()) for unit in BUDGET_UNITS}
    blocks: list[Block] = [_table(steps, totals), *_next_steps(plan, done)]
    return CommandOutput(blocks, {"steps": steps, **totals}, out=plan.folder.path)


def _passed_rows(run: RunFolder) -> int:
    rows = scan_table("rollouts", run.parts("rollouts")).filter(CHOSEN["sft"])
    return int(rows.select(pl.len()).collect(engine="streaming").item())


def _table(steps: Tree, totals: Tree) -> TextTable:
    def line(name: str, own: Tree) -> list[str]:
        rows, out = own.get("rows"), own.get("out")
        return [
            *(name, own.get("state", ""), "" if rows is None else f"{rows:,}"),
            f"{own['tokens']:,.0f}" if own["tokens"] else "",
            *[money(own["dollars"]) if own["dollars"] else ""] * bool(totals["dollars"]),
            shell_path(Path(out)) if out else "",
        ]

    header = ["step", "state", "rows", "tokens", *["cost"] * bool(totals["dollars"]), "out"]
    return TextTable(header, [*map(line, steps, steps.values()), line("(all)", totals)])


def _next_steps(plan: ChainPlan, done: dict[str, CommandOutput]) -> list[Block]:
    runs = [step for step in plan.chain.steps if step.kind != "export"]
    if runs[-1].name not in done:
        return []
    run = shell_path(plan.folder.run(runs[-1].name).path)
    commands = [f"show {run}", f"export {run} --format table --out table.parquet"]
    commands += [f"publish {run} OWNER/NAME --dry-run preview"]
    return ["Try next:", suggestions(commands)]
