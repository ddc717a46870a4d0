"""Builds a run's context. All that can be refused is, before run.json is written."""

import logging
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from rollmill.pipeline.curriculum.ladder import reachable_levels
from rollmill.pipeline.datasets.run_source import read_runs
from rollmill.pipeline.durable import write_json
from rollmill.pipeline.engines.base import LaunchPlan
from rollmill.pipeline.engines.batch.ledger import Ledger
from rollmill.pipeline.engines.manager import EngineManager
from rollmill.pipeline.envs.base import Environment
from rollmill.pipeline.envs.registry import environment_class
from rollmill.pipeline.envs.row_environment import RowEnvironment
from rollmill.pipeline.envs.task import Split
from rollmill.pipeline.envs.tools.toolbox import tool_hash
from rollmill.pipeline.envs.user_code import code_hash
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.evaluation.held_out import EvaluationSet
from rollmill.pipeline.event_loop import EventLoop
from rollmill.pipeline.hashing import stable_hash
from rollmill.pipeline.inputs.rows import fingerprint
from rollmill.pipeline.inputs.source import Source
from rollmill.pipeline.models.policy import is_whole, weights_hash
from rollmill.pipeline.recipe.engine import EngineSettings
from rollmill.pipeline.recipe.files import Tree, lookup
from rollmill.pipeline.recipe.schema import OFF, Recipe
from rollmill.pipeline.recipe.section import RewardTerm
from rollmill.pipeline.rollouts.budget import BudgetTracker, refuse_unpriced
from rollmill.pipeline.rollouts.ray import ray_executor_for
from rollmill.pipeline.run.batches import (
    close_waves,
    forget_stored_groups,
    journal_flusher,
    recover_batches,
    waves_for,
)
from rollmill.pipeline.run.context import RunContext
from rollmill.pipeline.run.first_task import first_task, show_task
from rollmill.pipeline.run.gpu_demands import ExpectedWork, expected_work
from rollmill.pipeline.run.gpu_plan import plan_gpus
from rollmill.pipeline.run.node_plan import plan_nodes, trains_on_nodes
from rollmill.pipeline.run.policies import Policies
from rollmill.pipeline.run.row_queue import file_of, release_idle_notes
from rollmill.pipeline.run.tracking import Tracker
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.lineage import inherited_chain
from rollmill.pipeline.store.manifest import manifest_in
from rollmill.pipeline.store.policies import (
    copy_policy,
    inherited_policy,
    saved_policies,
    starting_policy,
)
from rollmill.pipeline.store.run_settings import Invocation, describe, resolve
from rollmill.pipeline.store.writer import RunWriter
from rollmill.pipeline.training.launch import TrainerWorkers

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CommandNeeds:
    samples: Split | None = None
    """The tasks that the policy's engine is asked. None: there is no such engine."""
    trains: bool = False
    scores: bool = True
    """It loads the environment."""
    reads_tasks: bool = True
    """If not, its tasks are those that its parent stored."""
    reads_labels: bool = False
    """It asks only the judge, about `labels`."""

    @property
    def has_policy(self) -> bool:
        return bool(self.samples) or self.trains


NEEDS = {
    "run": CommandNeeds(samples="train", trains=True),
    "generate": CommandNeeds(samples="train"),
    "evaluate": CommandNeeds(samples="eval"),
    "train": CommandNeeds(trains=True, scores=False),
    "score": CommandNeeds(),
    "rescore": CommandNeeds(reads_tasks=False),
    "calibrate": CommandNeeds(reads_labels=True),
}


def set_up(invocation: Invocation, folder: RunFolder, cleanup: ExitStack) -> RunContext:
    stored = folder.description() if folder.is_run() else None
    invocation, recipe = resolve(invocation, stored)
    needs = NEEDS[invocation.command]
    has_rounds = bool(needs.samples) and needs.trains and recipe.train.enabled
    policies = Policies(recipe, folder, stored, trains=has_rounds)

    chain = read_runs(recipe, folder, cleanup) if needs.scores and needs.reads_tasks else {}
    env = None
    roles: dict[str, EngineSettings] = {"policy": policies.settings} if needs.samples else {}
    if needs.scores:
        env = environment_class(recipe.env.name)(recipe.env)
        cleanup.callback(env.close)
        cleanup.callback(env.recipe_tools.close)
        check_environment(needs, recipe, env)
        roles |= auxiliary_models(needs, recipe, env)
    if "teacher" in roles and policies.teacher_settings:
        roles["teacher"] = policies.teacher_settings
    _refuse_without_signal(invocation, recipe, env)
    refuse_unpriced(recipe.budget, roles)

    @cache
    def evaluation_set() -> EvaluationSet:
        assert env is not None
        return EvaluationSet(recipe, env)

    def work() -> ExpectedWork:
        return expected_work(invocation, recipe, env, evaluation_set)

    def policy_plan() -> LaunchPlan:
        start = starting_policy(policies.settings, folder, stored) if needs.samples else None
        whole = bool(needs.samples) and (policies.has_whole_weights() or is_whole(start))
        return LaunchPlan(folder.logs, teacher_rank=policies.teacher_rank(), whole_weights=whole)

    has_trainer = has_rounds or (invocation.command == "train" and not saved_policies(folder))
    if on_nodes := has_trainer and trains_on_nodes(recipe, invocation.command):
        model = policies.base_model
        plan, workers = plan_nodes(recipe, model, work, folder.logs, cleanup, samples=has_rounds)
    else:
        cleanup.callback((workers := TrainerWorkers(folder.logs)).close)
        on_ray = bool(needs.samples and recipe.ray and recipe.ray.address != OFF)
        # Beside Ray's workers, only the recipe can say which GPUs are the trainer's.
        plans_trainer = has_trainer and (not on_ray or bool(recipe.train.devices))
        trained = (lambda: policies.base_model) if plans_trainer else None
        plan = plan_gpus(recipe, {} if on_ray else roles, trained, work, policy_plan)
        plan = replace(plan, train=(plan.train or recipe.train).model_copy(update={"nodes": None}))
    planned, roles = plan.applied_to(recipe), plan.engines(roles)

    loop = EventLoop()
    cleanup.callback(loop.close)
    trainer_devices = planned.train.all_devices if has_rounds and not on_nodes else ()
    ledger = Ledger(folder.batches)
    cleanup.callback(ledger.close)
    waves, batch_engines = waves_for(recipe, roles, ledger, samples=bool(needs.samples))
    ray = ray_executor_for(recipe, trainer_devices) if needs.samples else None
    engines = EngineManager(
        roles,
        loop,
        cleanup,
        logs=folder.logs,
        trainer_devices=() if ray else trainer_devices,
        take_turns=recipe.take_turns,
        overlaps=has_rounds and recipe.max_staleness > 0,
        whole_weights=bool(needs.samples) and policies.has_whole_weights(),
        create=ray.engine if ray else None,
        made=batch_engines,
    )

    identities = _model_identity(needs, invocation, policies, engines)
    if needs.samples:
        teacher = engines.by_role.get("teacher")
        identities["teacher_id"] = teacher and policies.teacher.policy_id
        identities["teacher_revision"] = teacher and teacher.revision
    adapter = starting_policy(policies.settings, folder, stored) if needs.has_policy else None
    if adapter is None and invocation.parents:
        adapter = inherited_policy(invocation.parents[0], identities["model_revision"])
    identities |= _input_identities(needs, invocation, recipe, adapter)
    schema = env and env.output_schema
    identities["schema_hash"] = schema and schema.content_hash
    identities["fields_schema"] = schema and schema.stored
    if isinstance(env, RowEnvironment):
        identities["scored_columns"] = env.scored_columns()
    tasks_hash = None
    if invocation.command == "generate" and isinstance(env, RowEnvironment) and file_of(env):
        tasks_hash = fingerprint(env.source(), quick=True)
        if stored is None:  # or else the file may have grown, which only its rows can tell
            identities["tasks_hash"] = tasks_hash
        elif stored.get("tasks_hash") == tasks_hash:
            files = manifest_in(folder.path)["files"].items()
            env.file.note_sampled(sum(own["rows"] for name, own in files if "tasks/" in name))
    elif source := _task_source(needs, invocation, recipe):
        identities["tasks_hash"] = fingerprint(source)
    description = describe(invocation, recipe, identities, stored) | chain
    if stored is None and not needs.reads_tasks:
        description |= inherited_chain(invocation.parents)
    held_out = None
    if env and needs.samples:
        held_out = evaluation_set() if needs.samples == "eval" else None
        show_task(held_out.tasks[0] if held_out else first_task(recipe, env))

    log.info("%s %s", "Resuming" if stored else "Writing to", folder.path)
    if plan.text:
        log.info("%s", plan.text)
    if stored is None:
        write_json(folder.description_file, description)
    if adapter is not None and not folder.policy(0).exists():
        copy_policy(adapter, folder.policy(0))
    writer = RunWriter(folder, seal_after_s=recipe.seal_after_s)
    cleanup.callback(writer.close)
    cleanup.callback(release_idle_notes, writer, ledger)
    budget = BudgetTracker(recipe.budget, folder, writer, description["run_id"])
    cleanup.callback(budget.close)
    if waves:
        run_id = description["run_id"]
        waves.open(budget, journal_flusher(recipe, folder, writer, run_id), run_id)
        if stored is not None and recipe.mirror and not folder.batches.exists():
            recover_batches(waves, stored, loop)
        may_grow = invocation.command == "generate"
        forget_stored_groups(waves, folder, recipe.sampling.group_size * may_grow)
        cleanup.callback(close_waves, waves, folder, loop)
    tracker = None
    if recipe.wandb is not None and needs.has_policy:
        tracker = Tracker(recipe, folder, description["run_id"])
        cleanup.push(tracker.close)

    context = RunContext(
        invocation=invocation,
        recipe=planned,
        folder=folder,
        description=description,
        loaded_env=env,
        held_out=held_out,
        policies=policies,
        engines=engines,
        trainer_workers=workers,
        writer=writer,
        budget=budget,
        tracker=tracker,
        loop=loop,
        cleanup=cleanup,
        gpu_plan=plan.text,
        tasks_hash=tasks_hash,
        remote_executor=ray,
        waves=waves,
    )
    if ray:
        ray.open(context.rollout_context, writer, budget)
        cleanup.callback(lambda: loop.run(ray.close()))
    return context


def check_environment(needs: CommandNeeds, recipe: Recipe, env: Environment) -> None:
    _ = env.shaping, env.output_schema  # loads the user's files
    settings = recipe.train
    is_on_policy = needs.trains and settings.enabled and settings.is_policy_gradient
    if env.enforces_schema and is_on_policy and not settings.assume_on_policy:
        raise InputError(
            f"{settings.algo_name} needs the policy's own replies, the invalid ones too, and "
            "env.enforce_schema constrains and replaces them. Leave it unset: an invalid reply is "
            "then a wrong answer."
        )
    if needs.samples:
        reachable_levels(recipe.curriculum, env.levels)
    tools = getattr(env, "tools", None)
    if env.is_single_turn and isinstance(tools, list | tuple) and any(map(callable, tools)):
        log.warning(
            "The model gets none of the environment's `tools`. List them in an Episode's `tools`, "
            "or in the recipe's env.tools."
        )
    if needs.reads_tasks:
        env.check(recipe)
        env.check_reward_parameters()
    else:
        env.recipe_tools.use_stored_results()
    if needs.samples or (env.has_episodes and not needs.reads_labels):
        env.recipe_tools.check()


def _refuse_without_signal(invocation: Invocation, recipe: Recipe, env: Environment | None) -> None:
    """Evaluation needs scores. GRPO and DPO also need the replies that did not pass."""
    algo = recipe.train.algo
    trains = invocation.command == "run" and recipe.train.enabled
    if env and trains and algo == "distill":
        if recipe.train.reward_weight and (
            env.score_kind == "none" or recipe.sampling.group_size < 2
        ):
            raise InputError(
                "train.reward_weight compares the rewards of several replies to a task, so it "
                "needs rewards and a --group-size of 2 or more."
            )
        if env.score_kind == "none" and recipe.filter.keep == "signal":
            raise InputError("Nothing scores these replies, so filter.keep=signal would keep none.")
        return
    if env and env.score_kind == "none" and (trains or invocation.command == "evaluate"):
        raise InputError(
            f"Nothing scores these replies, so `rollmill {invocation.command}` has no reward to "
            "go by. Add env.rewards; or make the rows with `rollmill generate`, and learn from "
            "them with `rollmill train RUN --algo sft`."
        )
    if algo not in ("grpo", "dpo"):
        return
    needs = f"{algo.upper()} compares the rewards of several replies to a task, good and bad"
    if trains and recipe.filter.keep == "passed":
        raise InputError(
            f"{needs}, but filter.keep is `passed`. Use --algo sft; or give --set "
            "filter.keep=signal and a --group-size of 2 or more."
        )
    for parent in invocation.parents if invocation.command == "train" else ():
        if lookup(parent.description(), "recipe.filter.keep") == "passed":
            raise InputError(
                f"{needs}, but {parent.path} keeps only those that passed or were never scored. "
                "Use --algo sft. If it has several replies to a task, `rollmill rescore` with "
                "rewards and --set filter.keep=signal makes a run that fits."
            )


def auxiliary_models(
    needs: CommandNeeds, recipe: Recipe, env: Environment
) -> dict[str, EngineSettings]:
    roles = env.all_roles() if needs.samples else env.all_roles() - {"rewriter"}
    if not needs.reads_tasks:  # its conversations are over, and their turns are stored
        roles = roles - {"simulated_user"}
    found = {}
    for role in ["judge"] if needs.reads_labels else sorted(roles):
        if (settings := getattr(recipe, role)) is None:
            flags = ", or give --judge-model, with --judge-url for an API" * (role == "judge")
            raise InputError(f"This needs a {role}: add a `{role}:` section to the recipe{flags}.")
        found[role] = settings
    if needs.samples and recipe.teacher:
        found["teacher"] = recipe.teacher
    return found


def _model_identity(
    needs: CommandNeeds, invocation: Invocation, policies: Policies, engines: EngineManager
) -> Tree:
    """What a resumed run must share with its start, by content rather than by name."""
    names = ("model_revision", "tokenizer_hash", "template_hash")
    if needs.samples:
        engine = engines.by_role["policy"]
        values = (engine.revision, engine.tokenizer_hash, engine.template_hash)
    elif needs.trains:
        chat = policies.chat_format
        values = (policies.base_model.revision, chat.tokenizer_hash, chat.template_hash)
    else:
        parent = invocation.parents[0].description() if invocation.parents else {}
        return {name: parent.get(name) for name in names}
    return dict(zip(names, values, strict=True))


def _input_identities(
    needs: CommandNeeds, invocation: Invocation, recipe: Recipe, adapter: Path | None
) -> Tree:
    identities: Tree = {"adapter_hash": adapter and weights_hash(adapter)}
    if parents := invocation.parents:
        identities["parent_ids"] = sorted(run.description()["run_id"] for run in parents)
    if needs.scores:
        identities["code_hashes"] = _code_hashes(recipe)
    if needs.scores and needs.reads_tasks:
        identities["code_hashes"] += [f"tools {tool_hash(entry)}" for entry in recipe.env.tools]
    return identities


def _task_source(needs: CommandNeeds, invocation: Invocation, recipe: Recipe) -> Source | None:
    source = recipe.labels if needs.reads_labels else getattr(recipe.env, "tasks", None)
    return None if invocation.parents else source


def _code_hashes(recipe: Recipe) -> list[str]:
    terms = {"rewards": getattr(recipe.env, "rewards", []), "shaping": recipe.env.shaping}
    return [code_hash(recipe.env.name)] + [
        f"{use} {_term_hash(term)}" for use in terms for term in terms[use]
    ]


def _term_hash(term: RewardTerm) -> str:
    options = term.model_dump(exclude={"function", "weight", "full_mark"})
    return (
        f"{term.weight} {code_hash(term.function or 'rubric')}"
        + (f" of {term.full_mark}" if term.full_mark else "")
        + (f" with {stable_hash(options)}" if options else "")
    )
