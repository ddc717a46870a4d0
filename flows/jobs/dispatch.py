"""From a command's name and flags to its job. Each job's libraries load when it is asked for."""

from importlib import import_module
from typing import Any

from rollmill.flows.jobs.outcome import Outcome

_ONE_STAGE = ("generate", "train", "evaluate", "score", "rescore", "calibrate")


def perform(command: str, options: dict[str, Any]) -> Outcome:
    if command in _ONE_STAGE:
        from rollmill.flows.jobs.stages import one_stage

        return one_stage(command, options).unless_short()
    module = import_module(f"rollmill.flows.jobs.{'importing' if command == 'import' else command}")
    outcome: Outcome = module.job(**options)
    return outcome.unless_short()
