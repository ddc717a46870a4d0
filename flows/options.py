"""The options that commands and flows share, and the recipe field that each one sets."""

from collections.abc import Mapping, Sequence
from typing import Any

from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.run_settings import Invocation
from rollmill.pipeline.store.sources import RunSource, open_sources

_FIELD_OF = {
    "engine": "policy.engine",
    "base_url": "policy.base_url",
    "model": "policy.model",
    "policy": "policy.adapter",
    "seed": "seed",
    "groups": "groups",
    "keep": "keep",
    "rounds": "rounds",
    "group_size": "sampling.group_size",
    "level": "curriculum.level",
    "algo": "train.algo",
    "max_staleness": "max_staleness",
    "samples": "evaluation.samples",
    "tasks": "env.tasks",
    "run_code_without_sandbox": "env.unsafe_no_sandbox",
    "judge_url": "judge.base_url",
    "judge_model": "judge.model",
    "against": "evaluation.against",
    "labels": "labels",
    "screen": "screen.enabled",
    "ray": "ray.address",
    "mirror": "mirror",
    **{f"budget_{unit}": f"budget.{unit}" for unit in ("tokens", "dollars", "hours")},
}


def invocation_of(command: str, options: Mapping[str, Any]) -> Invocation:
    """`options` are a flow's parameters or parsed flags; None means that one was not given."""
    fields = dict(options.get("set") or {})
    for name, field in _FIELD_OF.items():
        if options.get(name) is not None:
            fields[field] = options[name]
    if options.get("no_train") is not None:
        fields["train.enabled"] = not options["no_train"]
    return Invocation(
        command,
        recipe=options.get("recipe") or "",
        small=bool(options.get("small")),
        fields=fields,
        parents=_parents(command, options["runs"]) if "runs" in options else (),
    )


def _parents(command: str, runs: Sequence[str]) -> tuple[RunSource, ...]:
    return open_sources(runs) if command == "train" else tuple(map(RunFolder.existing, runs))
