"""TRL's side: GRPOTrainer with the recipe's model, tasks, prompt tokens, reward and adapter.

A round is one generation batch, of the recipe's `groups` and `sampling.group_size`.
"""

import asyncio
import itertools
from contextlib import closing
from statistics import fmean
from typing import Any

from datasets import Dataset
from peft import LoraConfig
from transformers import AutoTokenizer, PrinterCallback, TrainerCallback, set_seed
from trl import GRPOConfig, GRPOTrainer

from rollmill.pipeline.curriculum.ladder import reachable_levels
from rollmill.pipeline.envs.base import Environment
from rollmill.pipeline.envs.registry import environment_class
from rollmill.pipeline.envs.task import Task, TaskKey
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.models.chat_format import ChatFormat
from rollmill.pipeline.models.identity import resolve_model
from rollmill.pipeline.models.loading import load_network
from rollmill.pipeline.models.lora_layers import default_layers
from rollmill.pipeline.recipe.schema import Recipe
from rollmill.pipeline.rollouts.scorer import last_reply, score_replies
from rollmill.pipeline.scoring.verdict import Reply

from .arms import Job
from .curves import Recorder

_ROWS_A_PASS = 8  # the fastest of 8 to 64 on a CPU, with short replies


def run_trl(job: Job, recorder: Recorder) -> None:
    recipe = job.recipe(job.arm.set)
    with closing(environment_class(recipe.env.name)(recipe.env)) as env, asyncio.Runner() as loop:
        _refuse_unfit(recipe, env)
        set_seed(job.seed)
        base, settings = resolve_model(recipe.policy.model, recipe.policy.revision), recipe.train
        chat, tasks = ChatFormat(base, recipe.policy), _tasks(recipe, env)
        network = load_network(base, settings.device, settings.dtype)
        network.generation_config.eos_token_id = sorted(chat.stop_ids)
        tokenizer = AutoTokenizer.from_pretrained(base.name, **base.loading_options)
        tokenizer.padding_side = "left"
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        prompts = [chat.prompt(task.prompt, recipe.sampling.prefill) for task in tasks]
        texts = [_text_of(prompt.token_ids, tokenizer) for prompt in prompts]
        scores: list[float | None] = []

        def reply_to(index: int, token_ids: list[int]) -> Reply:
            opening = prompts[index].opening
            message = {"role": "assistant", "content": opening + chat.text_of(token_ids)}
            cut_off = token_ids[-1] not in chat.stop_ids
            share = len(token_ids) / recipe.sampling.max_tokens
            return last_reply([*tasks[index].prompt, message], cut_off, share, opening)

        def reward(completion_ids: list[list[int]], index: list[int], **_: Any) -> list[Any]:
            verdicts, rows = [], zip(index, completion_ids, strict=True)
            for own, group in itertools.groupby(rows, key=lambda row: row[0]):
                replies = [reply_to(*row) for row in group]
                verdicts += loop.run(score_replies(env, tasks[own], replies, None))
            scores.extend(verdict.score for verdict in verdicts)
            return [own.score if own.reward is None else own.reward for own in verdicts]

        config = _config(job, recipe, network.device.type)
        layers = settings.lora_layers or default_layers(network)
        trainer = GRPOTrainer(
            network,
            reward,
            config,
            Dataset.from_dict({"prompt": texts, "index": range(len(texts))}),
            processing_class=tokenizer,
            callbacks=[_AfterRounds(job, recorder, config.max_steps // recipe.rounds, scores)],
            peft_config=LoraConfig(
                r=settings.lora_rank,
                lora_alpha=settings.lora_alpha,
                target_modules="all-linear" if layers == ["all-linear"] else layers,
                task_type="CAUSAL_LM",
            ),
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()


class _AfterRounds(TrainerCallback):
    """Saving the adapter is not timed, though rollmill's saving is."""

    def __init__(
        self, job: Job, recorder: Recorder, updates_a_round: int, scores: list[float | None]
    ) -> None:
        self._job, self._recorder, self._scores = job, recorder, scores
        self._updates_a_round = updates_a_round

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._recorder.end_start_up()

    def on_step_end(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        number, unfinished = divmod(state.global_step, self._updates_a_round)
        if unfinished:
            return
        with self._recorder.new_point(number) as point:
            new = self._scores[self._recorder.points[-1].rollouts :]
            point.pass_rate = fmean([score for score in new if score is not None] or [0])
            point.rollouts, point.updates = len(self._scores), state.global_step
            point.policy = f"policies/{number:04d}"
            model.save_pretrained(self._job.folder / point.policy, save_embedding_layers=False)


def _config(job: Job, recipe: Recipe, device: str) -> GRPOConfig:
    assert job.arm.trl is not None and recipe.groups is not None
    own, rollouts = dict(job.arm.trl), recipe.groups * recipe.sampling.group_size
    batch = own.pop("batch_size", rollouts)
    rows = own.setdefault("per_device_train_batch_size", min(batch, _ROWS_A_PASS))
    if rollouts % batch or batch % rows:
        raise InputError(
            f"trl.batch_size ({batch}) must divide a round's {rollouts} rollouts, and "
            f"trl.per_device_train_batch_size ({rows}) must divide it."
        )
    # TRL's defaults of bfloat16 and checkpointing would only slow it down on a CPU.
    fastest = {"bf16": False, "gradient_checkpointing": False, "dataloader_pin_memory": False}
    try:
        return GRPOConfig(
            **fastest | own,
            output_dir=str(job.folder),
            max_steps=recipe.rounds * rollouts // batch * own.get("num_iterations", 1),
            generation_batch_size=rollouts,
            gradient_accumulation_steps=batch // rows,
            num_generations=recipe.sampling.group_size,
            max_completion_length=recipe.sampling.max_tokens,
            temperature=recipe.sampling.exact_temperature,
            shuffle_dataset=False,
            use_cpu=device == "cpu",
            seed=job.seed,
            save_strategy="no",
            logging_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
    except (TypeError, ValueError) as error:
        raise InputError(f"Check the arm's `trl` settings: {error}") from error


def _tasks(recipe: Recipe, env: Environment) -> list[Task]:
    """rollmill's own, in their order. TRL has no ladder, so it gets the evaluated levels."""
    reachable = reachable_levels(recipe.curriculum, env.levels)
    levels = (recipe.evaluation.levels if len(reachable) > 1 else None) or reachable or [None]
    assert recipe.groups is not None
    return [
        env.task(TaskKey(recipe.seed, "train", index, levels[index % len(levels)]))
        for index in range(recipe.rounds * recipe.groups)
    ]


def _text_of(token_ids: list[int], tokenizer: Any) -> str:
    """A text that TRL encodes as these very tokens. A tokenizer may add the first by itself."""
    for start in (0, 1):
        if tokenizer(text := tokenizer.decode(token_ids[start:]))["input_ids"] == token_ids:
            return text
    raise InputError(f"TRL would not get the same tokens for the prompt {text!r}.")


def _refuse_unfit(recipe: Recipe, env: Environment) -> None:
    if not env.is_single_turn or env.all_roles() or env.output_schema:
        raise InputError("An arm of TRL needs a task of one turn, without a judge or a schema.")
    if recipe.groups is None or recipe.keep:
        raise InputError(
            "An arm of TRL samples a fixed number of groups: set `groups`, not `keep`."
        )
    if recipe.train.weights != "lora" or recipe.policy.adapter:
        raise InputError("An arm of TRL trains a new LoRA adapter on the base model.")
