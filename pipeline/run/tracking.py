"""Sends a run's metrics to Weights & Biases. The run folder has them all the same."""

import os
from collections import defaultdict
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

from rollmill.pipeline.errors import InputError
from rollmill.pipeline.recipe.schema import Recipe
from rollmill.pipeline.store.folder import RunFolder
from rollmill.schemas.records import Metric


class Tracker:
    def __init__(self, recipe: Recipe, folder: RunFolder, run_id: str) -> None:
        assert recipe.wandb is not None
        if find_spec("wandb") is None:
            raise InputError(
                "The recipe has a `wandb` section. In rollmill's checkout, run: "
                "pip install '.[wandb]'"
            )
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        folder.logs.mkdir(exist_ok=True)
        try:
            self._run = wandb.init(
                project=recipe.wandb.project,
                entity=recipe.wandb.entity,
                name=recipe.wandb.name or folder.path.name,
                id=run_id,
                resume="allow",
                dir=folder.logs,
                config=recipe.model_dump(mode="json"),
                reinit="create_new",
                # Capturing the console would break the progress bars.
                settings=wandb.Settings(console="off", silent=True, disable_git=True),
            )
        except (wandb.Error, ValueError) as error:
            raise InputError(
                f"Weights & Biases did not start: {error} Set WANDB_API_KEY, or WANDB_MODE=offline."
            ) from error
        self._run.define_metric("*", step_metric="round")
        self._run.define_metric("train/*", step_metric="update")

    def log(self, metrics: Sequence[Metric], update: int | None = None) -> None:
        """`update` counts through the whole run."""
        by_round: dict[int, dict[str, Any]] = defaultdict(dict)
        for metric in metrics:
            name = f"{metric.stage}/{metric.name}" + f"/level_{metric.level}" * bool(metric.level)
            by_round[metric.round][name] = metric.text if metric.value is None else metric.value
        for number, values in by_round.items():
            self._run.log(
                {"round": number, **({} if update is None else {"update": update}), **values}
            )

    def close(self, error_kind: type[BaseException] | None, *_: object) -> None:
        self._run.finish(exit_code=int(error_kind is not None))
