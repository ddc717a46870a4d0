"""Chooses the stored rows that an algorithm learns from, and deals them into updates.

One file is in memory at a time. A group never spans files, so every group arrives whole.
"""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl

from rollmill.pipeline.errors import InputError
from rollmill.pipeline.hashing import stable_seed
from rollmill.pipeline.models.chat_format import ChatFormat
from rollmill.pipeline.recipe.training import TrainSettings
from rollmill.pipeline.store.frames import scan
from rollmill.pipeline.training.objectives import advantages

_USABLE = (pl.col("status") == "ok") & ~pl.col("removed")
# Where a judge scored: the winners of a comparison, and the upper half of a rubric's scale.
_PASSED = pl.col("correct").fill_null(
    pl.when(score_kind="relative").then(pl.col("score") > 0).otherwise(pl.col("score") >= 0.5)
)
_CHOSEN = {
    "grpo": _USABLE & pl.col("kept") & (pl.col("variant") != "primed"),
    # By each row's own verdict, so that a teacher who is always right still gives data.
    "sft": _USABLE & pl.col("finish_reason").ne_missing("length") & _PASSED,
}
_COLUMNS = {
    "grpo": [
        *("prompt_token_ids", "completion_token_ids", "logprobs", "loss_mask"),
        *("temperature", "reward"),
    ],
    "sft": ["task_prompt", "completion", "prefill"],
}
_OTHER_DISTRIBUTION = {
    "have no log-probabilities": pl.col("logprobs").is_null(),
    "were sampled greedily": pl.col("temperature") == 0,
    "were sampled with top-p or top-k": (pl.col("top_p") < 1) | pl.col("top_k").is_not_null(),
    "have raw log-probabilities, but were sampled at a temperature other than 1": (
        pl.col("logprobs_mode").ne_missing("processed") & pl.col("temperature").ne_missing(1)
    ),
}


@dataclass(frozen=True)
class Example:
    prompt: list[int]
    completion: list[int]
    mask: list[bool]
    temperature: float = 1.0
    advantage: float = 0.0
    behaviour: list[float] | None = None
    """The sampler's log-probabilities. None: taken to be on-policy."""


class Examples:
    def __init__(
        self, files: Sequence[Path], settings: TrainSettings, chat: ChatFormat, seed: int
    ) -> None:
        self._files, self._settings, self._chat, self._seed = files, settings, chat, seed
        if settings.algo == "grpo":
            self._refuse_unsuited_rows()

    def updates(self, epoch: int, longest: int | None) -> Iterator[list[Example]]:
        """The same for the same epoch. Examples of more than `longest` tokens are left out."""
        rng = random.Random(stable_seed(self._seed, "training order", epoch))
        update: list[Example] = []
        for file in rng.sample(self._files, len(self._files)):
            for unit in self._units(file, rng):
                update += [
                    example
                    for example in unit
                    if longest is None or len(example.prompt) + len(example.completion) <= longest
                ]
                if len(update) >= self._settings.batch_size:
                    yield update
                    update = []
        if update:
            yield update

    def _units(self, file: Path, rng: random.Random) -> Iterator[list[Example]]:
        """What stays together in an update: a group for GRPO, a row for SFT."""
        algo = self._settings.algo
        # Sorted, as the stored order is that in which requests happened to finish.
        chosen = scan("rollouts", [file]).filter(_CHOSEN[algo])
        rows = chosen.sort("task_index", "group_id", "sample_index")
        table = rows.select("group_id", *_COLUMNS[algo]).collect()
        sizes = table["group_id"].rle().struct.field("len") if algo == "grpo" else [1] * len(table)
        spans, start = [], 0
        for size in sizes:
            spans.append((start, size))
            start += size
        rng.shuffle(spans)
        for span in spans:
            unit = table.slice(*span).to_dicts()
            yield self._grpo_group(unit) if algo == "grpo" else [self._sft_example(unit[0])]

    def _grpo_group(self, rows: list[dict[str, Any]]) -> list[Example]:
        rewards = [row["reward"] for row in rows]
        if len(rows) < 2:
            return []
        relative = advantages(rewards, scale=self._settings.scale_advantages)
        return [
            Example(
                prompt=row["prompt_token_ids"],
                completion=row["completion_token_ids"],
                mask=row["loss_mask"] or [True] * len(row["completion_token_ids"]),
                temperature=row["temperature"] or 1.0,
                advantage=advantage,
                behaviour=None if self._settings.assume_on_policy else row["logprobs"],
            )
            for row, advantage in zip(rows, relative, strict=True)
            if row["completion_token_ids"]
        ]

    def _sft_example(self, row: dict[str, Any]) -> Example:
        prompt, reply = self._chat.example(row["task_prompt"], row["completion"], row["prefill"])
        return Example(prompt, reply, [True] * len(reply))

    def _refuse_unsuited_rows(self) -> None:
        wrong_tokens = {
            "have no token ids, as the openai engine gives none": (
                pl.col("completion_token_ids").is_null()
            ),
            "come from a model with another tokenizer": (
                pl.col("tokenizer_hash") != self._chat.tokenizer_hash
            ),
        }
        faults = wrong_tokens | ({} if self._settings.assume_on_policy else _OTHER_DISTRIBUTION)
        chosen = scan("rollouts", self._files).filter(_CHOSEN["grpo"])
        counts = chosen.select(**{fault: test.sum() for fault, test in faults.items()})
        for fault, count in counts.collect(engine="streaming").row(0, named=True).items():
            if count:
                advice = "--algo sft works on their text"
                if fault not in wrong_tokens:
                    advice += ", and --set train.assume_on_policy=true accepts the bias"
                raise InputError(f"GRPO cannot use these rows: {count} of them {fault}. {advice}.")
