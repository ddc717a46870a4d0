"""`rollmill estimate`: the first groups of a run, and what the whole would take."""

import shlex
from collections.abc import Callable
from typing import Any

from rollmill.flows.display import Block, Commands, Table
from rollmill.flows.jobs.outcome import Outcome
from rollmill.flows.options import invocation_of
from rollmill.flows.summaries import money, percent
from rollmill.flows.typed import program, shown
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.run.coverage import target_of
from rollmill.pipeline.run.estimate import Range, project
from rollmill.pipeline.run.generate import sample_round
from rollmill.pipeline.run.opening import folder_for, open_run


def job(sample: int, **options: Any) -> Outcome:
    """The sample is an ordinary `generate` run, so that it can go on as the real one."""
    if sample < 2:
        raise InputError("--sample must be 2 or more.")
    asked = invocation_of("generate", options)
    folder = folder_for(options["out"], asked)
    with open_run(asked, folder) as context:
        target, rounds = target_of(context), options["rounds"] or 1
        sample_round(context, target, most=sample)
        found = project(context, target, rounds)

    styles: dict[str, Callable[[float], str]] = {
        "share_kept": percent,
        **dict.fromkeys(("groups", "kept_groups", "tokens"), "{:,.0f}".format),
        "hours": lambda hours: f"{hours:,.0f}" if hours >= 100 else f"{hours:.2g}",
        "dollars": money,
    }
    ranges: dict[str, Range] = {name: own for name in styles if (own := getattr(found, name))}
    rows = [[name.replace("_", " "), *map(styles[name], own)] for name, own in ranges.items()]
    aim = f"{target.keep:,} kept groups" if target.keep else f"{target.groups:,} groups"
    aim += f", {rounds} times" * (rounds > 1)
    notes = "Training and evaluation are not counted, nor that the ladder and the policy move."
    if found.dollars is None:
        notes += "\nFor a cost, set policy.price or budget.dollars_per_hour."
    go_on = f"{program()} generate {shlex.quote(asked.recipe)} --out {shown(folder.path)}"
    blocks: list[Block] = [
        f"From {found.sampled_groups} groups, for {aim}:",
        Table(["", "likely", "low", "high"], rows),
        f"{notes}\nThe sample is stored, and this goes on from it:",
    ]
    figures = {name: own._asdict() for name, own in ranges.items()}
    return Outcome(
        [*blocks, Commands([go_on])],
        {"sampled_groups": found.sampled_groups, "dollars": None, **figures},
        out=folder.path,
    )
