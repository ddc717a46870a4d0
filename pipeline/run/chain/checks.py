"""Checks each step of a chain before the first is paid for.

A step is set up as it will be, but on a stand-in for the run that it reads: one with that run's
columns and fields, and made-up values. So the checks are those of the commands themselves.
"""

import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from rollmill.pipeline.datasets.curate.curate import curate
from rollmill.pipeline.datasets.curate.settings import resolve_settings
from rollmill.pipeline.datasets.export.export import check_export
from rollmill.pipeline.datasets.export.options import ExportOptions
from rollmill.pipeline.datasets.run_source import open_source_table, read_runs
from rollmill.pipeline.engines.batch.ledger import Ledger
from rollmill.pipeline.engines.manager import EngineManager
from rollmill.pipeline.envs.base import Environment
from rollmill.pipeline.envs.registry import environment_class
from rollmill.pipeline.envs.row_environment import RowEnvironment
from rollmill.pipeline.envs.task import Task
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.event_loop import EventLoop
from rollmill.pipeline.inputs.column_names import list_names
from rollmill.pipeline.inputs.rows import fingerprint, read_rows
from rollmill.pipeline.inputs.source import Source
from rollmill.pipeline.recipe.chain import ChainStep
from rollmill.pipeline.recipe.engine import EngineSettings
from rollmill.pipeline.recipe.schema import CurateSettings, Recipe
from rollmill.pipeline.rollouts.budget import refuse_unpriced
from rollmill.pipeline.run.batches import waves_for
from rollmill.pipeline.run.chain.folder import ChainFolder, write_recipe
from rollmill.pipeline.run.chain.stand_in import as_task, with_every_column, write_row, write_run
from rollmill.pipeline.run.first_task import first_task
from rollmill.pipeline.run.setup import NEEDS, auxiliary_models, check_environment
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.lineage import CHAIN, SOURCE_RUN, lineage, sampled_source, step_name
from rollmill.pipeline.store.lock import refuse_foreign
from rollmill.pipeline.store.run_settings import Invocation, describe, resolve


class ChainChecks:
    def __init__(self, folder: ChainFolder, scratch: Path, *, is_quick: bool) -> None:
        """If it `is_quick`, a large file is not read to its end, and so no column is checked."""
        self._folder, self._scratch, self._is_quick = folder, scratch, is_quick
        self._curated: dict[str, str] = {}
        """For each curation, the step that it reads."""

    def generate(self, step: ChainStep, *, small: bool) -> Recipe:
        with self._quietly(), ExitStack() as cleanup:
            given = Invocation(
                "generate", str(write_recipe(step, self._scratch)), small, step.flags
            )
            invocation, recipe = resolve(given, None)
            refuse_foreign(run := self._folder.run(step.name))
            if run.is_run():
                resolve(given, run.description())
                self._refuse_another_source(step, run)
            env = environment_class(recipe.env.name)(recipe.env)
            cleanup.callback(env.close)
            cleanup.callback(env.recipe_tools.close)
            roles = {"policy": recipe.policy, **auxiliary_models(NEEDS["generate"], recipe, env)}
            refuse_unpriced(recipe.budget, roles)
            self._make_engines(recipe, roles, cleanup)

            if step.source is None:
                linked = read_runs(recipe, run, cleanup)
                check_environment(NEEDS["generate"], recipe, env)
                tasks = self._own_tasks(recipe, env)
            elif (source := self._stand_in(step.source)).is_run():
                linked = {SOURCE_RUN: source.description()["run_id"], CHAIN: lineage(source)}
                tasks = [self._made_up_task(step, source, recipe, env)]
            else:
                return recipe
            if tasks:
                schema = {"fields_schema": env.output_schema and env.output_schema.stored}
                description = describe(invocation, recipe, {"model_revision": None}, None)
                write_run(self._stand_in(step.name), description | linked | schema, env, tasks)
        return recipe

    def curate(self, step: ChainStep) -> None:
        run, source = self._folder.run(step.name), self._stand_in(str(step.source))
        self._curated[step.name] = str(step.source)
        refuse_foreign(run)
        if run.is_run() and (command := run.description()["command"]) != "curate":
            raise InputError(f"{run.path} was made by `rollmill {command}`. Rename the step.")
        with self._quietly():
            settings = resolve_settings(str(write_recipe(step, self._scratch)), {}, [source], run)
            for test_set in settings.overlap:
                fingerprint(test_set)
            if source.is_run():
                # The rows are made up, so a condition is checked, and then removes none of them.
                conditions = CurateSettings(where=settings.where)
                curate([source], conditions, RunFolder(self._scratch / f".{step.name}"))
                curate([source], CurateSettings(), self._stand_in(step.name))

    def export(
        self, step: ChainStep, out: Path, options: ExportOptions, *, overwrite: bool
    ) -> None:
        source = self._stand_in(str(step.source))
        with self._quietly():
            check_export([source] * source.is_run(), out, options, overwrite=overwrite)

    def _make_engines(
        self, recipe: Recipe, roles: Mapping[str, EngineSettings], cleanup: ExitStack
    ) -> None:
        """That finds a missing key or model. No server is asked, as it may not be running yet."""
        _, batched = waves_for(recipe, roles, Ledger(self._scratch / ".batches"), samples=True)
        loads_tokenizers = not (self._is_quick or recipe.ray)
        made = {
            role: own
            for role, own in roles.items()
            if own.traits.is_api or (loads_tokenizers and not own.base_url)
        }
        cleanup.callback((loop := EventLoop()).close)
        EngineManager(made, loop, cleanup, logs=self._scratch, made=batched)

    def _refuse_another_source(self, step: ChainStep, run: RunFolder) -> None:
        """The step would refuse the other's rows too, but only after they were paid for."""
        if step.source is None or (before := sampled_source(run.description())) is None:
            return
        now = self._folder.run(self._curated.get(step.source, step.source))
        if not now.is_run() or now.description()["run_id"] != before["run_id"]:
            raise InputError(
                f"It began with the rows of {step_name(before)}, and would now read those of "
                f"another run, {now.path.name}. Give this step a new name too."
            )

    def _stand_in(self, name: str) -> RunFolder:
        return RunFolder(self._scratch / name)

    def _own_tasks(self, recipe: Recipe, env: Environment) -> list[Task]:
        if not isinstance(env, RowEnvironment) or not env.settings.tasks:
            return [first_task(recipe, env)]
        env.file.read_opening()
        if self._is_quick and not env.file.is_read:
            return []
        env.file.read_all()
        return list(with_every_column(env.file.tasks["train"]))

    def _made_up_task(
        self, step: ChainStep, stand_in: RunFolder, recipe: Recipe, env: Environment
    ) -> Task:
        source: Source = vars(recipe.env)["tasks"]
        with open_source_table(stand_in, source) as table:
            write_row(table.schema, file := self._scratch / f"{step.name}.parquet")
        source.read_from(file)
        try:
            check_environment(NEEDS["generate"], recipe, env)
            first_task(recipe, env)
        except InputError as error:
            place = f"{source.path}, row 1: "
            if place not in str(error):
                raise
            if (cause := str(error).partition(place)[2]).startswith("it has no "):
                raise InputError(
                    f"A row of {step.source} will not do: {cause.partition(' Fix the row')[0]} "
                    f"It will have: {list_names(table.schema.names)}."
                ) from None
            # Any other fault is of a made-up value.
        return next(read_rows(source, as_task))

    @contextmanager
    def _quietly(self) -> Iterator[None]:
        """The step itself will say it all again. Errors name the step, and not its stand-in."""
        logger = logging.getLogger("rollmill")
        level = logger.level
        logger.setLevel(logging.ERROR)
        try:
            yield
        except InputError as error:
            message = re.sub(rf"In the recipe {re.escape(str(self._scratch))}\S+: ", "", str(error))
            for folder in (self._scratch, self._folder.path):
                message = message.replace(f"which {folder}/", "which the step ")
            message = message.replace("--out holds another run", "It began with other settings")
            message = message.replace("Choose a new folder", "Give the step a new name")
            raise InputError(message.replace(f"{self._scratch}/", "")) from None
        finally:
            logger.setLevel(level)
