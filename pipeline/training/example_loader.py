"""Turns the selected rows into token sequences, and batches them into updates.

One file is in memory at a time. A group never spans files, so every group arrives whole.
"""

import itertools
import json
import operator
import random
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, lru_cache
from statistics import fmean, stdev
from typing import Any, NamedTuple

import polars as pl

from rollmill.pipeline.hashing import stable_seed
from rollmill.pipeline.store.sources import RolloutFile
from rollmill.pipeline.training import selection
from rollmill.pipeline.training.examples import Example, Unit
from rollmill.pipeline.training.job import TrainingJob
from rollmill.schemas.records import plain_messages
from rollmill.schemas.tables import SCHEMAS

_STD_FLOOR = 1e-4
_COMMON_COLUMNS = (
    *("task_index", "group_id", "sample_index", "rollout_id", "reward"),
    *("finish_reason", "version_start", "turns"),
)
_TEXT_COLUMNS = ("prompt", "task_prompt", "prefill", *selection.PAIR_COLUMNS)
_TOKEN_COLUMNS = ("prompt_token_ids", "completion_token_ids", "loss_mask", "tokenizer_hash")
_SAMPLING_COLUMNS = (
    *("logprobs", "segments", "policy_id", "stop_reason"),
    *("temperature", "top_p", "top_k", "logprobs_mode"),
)

_Batch = list[list[Unit]]


class _Stretch(NamedTuple):
    """Neighbouring tokens of a completion, from one policy or from the environment."""

    length: int
    version: int | None
    policy_id: str | None


def group_advantages(rewards: Sequence[float], *, scale: bool) -> list[float]:
    """Each reward less the group's mean. A group has at least two."""
    mean = fmean(rewards)
    std = stdev(rewards) + _STD_FLOOR if scale else 1.0
    return [(reward - mean) / std for reward in rewards]


def _with_even_end(batches: Iterator[_Batch]) -> Iterator[_Batch]:
    """The last two share their groups, as Adam steps as far on one left-over group as on many."""
    held: list[_Batch] = []
    for batch in batches:
        held.append(batch)
        if len(held) > 2:
            yield held.pop(0)
    if len(held) == 2:
        groups = held[0] + held[1]
        half = (len(groups) + 1) // 2
        held = [groups[:half], groups[half:]]
    yield from held


class ExampleLoader:
    def __init__(self, job: TrainingJob, max_length: int | None) -> None:
        self._job, self._settings, self._max_length = job, job.settings, max_length
        self._rows = lru_cache(maxsize=1)(self._read)
        self.even_end = job.settings.is_policy_gradient
        self.too_long = 0
        """Rows of the latest epoch that are longer than `max_length`."""
        self.without_signal = 0
        """GRPO's groups of the latest epoch whose rewards are all equal."""
        self.longest_row = 0
        """In tokens, among the rows so far that have a token to train on."""
        self.are_on_policy = True
        """Whether all rows so far have the starting policy's own log-probabilities."""

    def updates(
        self, epoch: int, before_file: Callable[[], None] = lambda: None
    ) -> Iterator[list[Unit]]:
        """The batch of each optimizer step. The order is seeded by the job and the epoch."""
        batches = self._batches(epoch, before_file)
        if self.even_end:
            batches = _with_even_end(batches)
        for batch in batches:
            yield [unit for bundle in batch for unit in bundle]

    def _batches(self, epoch: int, before_file: Callable[[], None]) -> Iterator[_Batch]:
        rng = random.Random(stable_seed(self._job.seed, "training order", epoch))
        batch: _Batch = []
        rollouts = self.too_long = self.without_signal = 0
        for file in rng.sample(self._job.files, len(self._job.files)):
            before_file()
            for units in self._bundles(file, rng):
                bundle = []
                for unit in units:
                    if self._max_length and max(map(len, unit)) > self._max_length:
                        self.too_long += len(unit)
                    else:
                        bundle.append(unit)
                        rollouts += len(unit)
                        if unit[0].trained_tokens:
                            self.longest_row = max(self.longest_row, *map(len, unit))
                batch += [bundle] if bundle else []
                if rollouts >= self._settings.rollouts_per_update:
                    yield batch
                    batch, rollouts = [], 0
        if batch:
            yield batch

    def _bundles(self, file: RolloutFile, rng: random.Random) -> Iterator[list[Unit]]:
        """What stays together in an update: a group for GRPO, a pair for DPO, a row for SFT."""
        algo, by_group = self._settings.algo, self._settings.is_policy_gradient
        rejected_for = self._rejected_for if algo == "dpo" else {}
        table = self._rows(file)
        bundles: list[list[int]]
        if by_group:
            groups = itertools.groupby(enumerate(table["group_id"]), key=lambda row: row[1])
            bundles = [[index for index, _ in group] for _, group in groups]
        elif algo == "dpo":
            index_of = {name: index for index, name in enumerate(table["rollout_id"])}
            chosen = (name for name in index_of if name in rejected_for)
            bundles = [[index_of[name], index_of[rejected_for[name]]] for name in chosen]
        else:
            bundles = [[index] for index in range(len(table))]
        rng.shuffle(bundles)
        for bundle in bundles:
            rows = [table.row(index, named=True) for index in bundle]
            yield self._from_group(rows) if by_group else [tuple(map(self._from_row, rows))]

    def _read(self, file: RolloutFile) -> pl.DataFrame:
        algo, oldest = self._settings.algo, self._job.oldest_version
        chosen = selection.CHOSEN[algo]
        if oldest is not None and not self._settings.is_policy_gradient:  # they take whole replies
            chosen &= (pl.col("version_start") >= oldest).fill_null(True)
        columns = sorted({*_COMMON_COLUMNS, *self._columns(file)})
        needed = sorted({*columns, *chosen.meta.root_names()})
        parts = [rows.filter(chosen).select(columns) for rows in file.batches(needed)]
        table = pl.concat(parts or [pl.DataFrame(SCHEMAS["rollouts"].empty_table())])
        if self._settings.is_policy_gradient:
            chat = self._job.chat
            selection.refuse_unfit_tokens(table, chat.tokenizer_hash, self._settings)
            selection.refuse_foreign_tokens(table, chat.vocabulary_size, self._settings.algo_name)
        else:
            table = table.with_columns(is_episode=selection.IS_EPISODE)
        # Sorted, as the stored order is that in which requests happened to finish.
        return table.sort("task_index", "group_id", "sample_index")

    def _columns(self, file: RolloutFile) -> tuple[str, ...]:
        if self._settings.algo == "grpo":
            return _TOKEN_COLUMNS + _SAMPLING_COLUMNS
        if self._settings.algo == "distill":
            return (*_TOKEN_COLUMNS, *_SAMPLING_COLUMNS, "teacher_logprobs")
        if file.name not in self._job.other_template:
            kinds = file.batches(selection.IS_EPISODE.meta.root_names())
            if any(rows.select(selection.IS_EPISODE.any()).item() for rows in kinds):
                return _TEXT_COLUMNS + _TOKEN_COLUMNS
        return _TEXT_COLUMNS

    @cached_property
    def _rejected_for(self) -> dict[str, str]:
        margin, files = self._settings.min_margin, self._job.files
        tables = (selection.for_pairing(self._rows(file)) for file in files)
        candidates = pl.concat(selection.candidate_pairs(rows, margin) for rows in tables)
        pairs = selection.best_pairs(candidates, self._settings.pairs_per_task)
        return dict(pairs.select("chosen", "rejected").iter_rows())

    def _from_group(self, rows: list[dict[str, Any]]) -> list[Unit]:
        settings, units = self._settings, list[Unit]()
        distils, rewards = settings.algo == "distill", [row["reward"] for row in rows]
        if len(set(rewards)) > 1 and (settings.reward_weight or not distils):
            advantages = group_advantages(rewards, scale=settings.scale_advantages)
        elif distils:
            advantages = [0.0] * len(rows)
        else:  # only `filter.keep: signal` drops those
            self.without_signal += 1
            return []
        for row, advantage in zip(rows, advantages, strict=True):
            if not (completion := row["completion_token_ids"]):
                continue
            sampled, stretches = _stored_mask(row), _stretches(row)
            if not any(mask := self._within_limit(sampled, stretches)) and any(sampled):
                continue
            is_cut_off = row["finish_reason"] == "length" or row["stop_reason"] == "max_tokens"
            if settings.mask_cut_off and is_cut_off:
                mask = [False] * len(completion)
            sampled_at = row["temperature"] or 1.0
            # A teacher has no temperature. Compared at another, its own copy would have to change.
            temperature = 1.0 if distils else sampled_at
            is_reweighted = temperature != sampled_at
            example = Example(
                prompt=row["prompt_token_ids"],
                completion=completion,
                mask=mask,
                temperature=temperature,
                advantage=advantage,
                behaviour=None if settings.assume_on_policy else row["logprobs"],
                fresh=_per_token(stretches, lambda own: own.policy_id == self._job.start.policy_id),
                ignored_tokens=sum(sampled) - sum(mask),
                teacher=row["teacher_logprobs"] if distils else (),
                is_reweighted=is_reweighted,
                **_provenance(row, mask, stretches),
            )
            is_fresh = all(example.trained(example.fresh))
            self.are_on_policy &= is_fresh and bool(example.behaviour) and not is_reweighted
            units.append((example,))
        return units

    def _within_limit(self, mask: list[bool], stretches: list[_Stretch]) -> list[bool]:
        """Without the tokens that are too stale. Their row still counts for the advantages."""
        oldest = self._job.oldest_version
        if oldest is None or all(own.version is None or own.version >= oldest for own in stretches):
            return mask
        is_recent = _per_token(stretches, lambda own: own.version is None or own.version >= oldest)
        return list(map(operator.and_, mask, is_recent))

    def _from_row(self, row: dict[str, Any]) -> Example:
        """For SFT and DPO, which train under the task's own prompt and not under a primed one."""
        if self._has_exact_tokens(row):
            tokens, mask = (row["prompt_token_ids"], row["completion_token_ids"]), _stored_mask(row)
            return Example(*tokens, mask, **_provenance(row, mask))
        if not row["task_prompt"]:
            prompt, completion = self._job.chat.plain_text(row["prefill"], row["completion"])
            mask = [True] * len(completion)
            return Example(prompt, completion, mask, **_provenance(row, mask))
        later = [{"role": "assistant", "content": row["completion"]}]
        if row["is_episode"]:
            later = plain_messages(row["messages"][len(row["prompt"]) :])
        prompt, completion, mask = self._job.chat.conversation(
            row["task_prompt"], later, json.loads(row["tools"] or "[]"), row["prefill"]
        )
        replies = sum(own["role"] == "assistant" for own in later)
        mask = _without_first_replies(mask, replies - (row["turns"] or replies))
        if row["finish_reason"] == "length" and sum(mask) > 1:  # it never ended its turn
            completion, mask = completion[:-1], mask[:-1]
        return Example(prompt, completion, mask, **_provenance(row, mask))

    def _has_exact_tokens(self, row: dict[str, Any]) -> bool:
        """An episode's messages lack what its tokens have, such as the spelling of its calls."""
        return bool(
            row["is_episode"]
            and row.get("tokenizer_hash") == self._job.chat.tokenizer_hash
            and row["prompt"] == row["task_prompt"]
            and row["prompt_token_ids"]
            and row["completion_token_ids"]
            and (row["loss_mask"] or row["turns"] == 1)
        )


def _without_first_replies(mask: list[bool], count: int) -> list[bool]:
    """Those of an imported prompt with tool calls, which `turns` does not count."""
    end = 0
    for _ in range(count):
        end = mask.index(False, mask.index(True, end))
    return [False] * end + mask[end:]


def _stored_mask(row: dict[str, Any]) -> list[bool]:
    return row["loss_mask"] or [True] * len(row["completion_token_ids"])


def _stretches(row: dict[str, Any]) -> list[_Stretch]:
    """A new policy may take over between two turns, and in mid-reply."""
    segments, length = row["segments"] or [], len(row["completion_token_ids"])
    stretches = [_Stretch(own["length"] or 0, own["version"], own["policy_id"]) for own in segments]
    if sum(own.length for own in stretches) != length:
        return [_Stretch(length, row["version_start"], row["policy_id"])]
    return stretches


def _per_token(stretches: list[_Stretch], holds: Callable[[_Stretch], bool]) -> list[bool]:
    flags: list[bool] = []
    for stretch in stretches:
        flags += [holds(stretch)] * stretch.length
    return flags


def _provenance(
    row: dict[str, Any], mask: list[bool], stretches: Sequence[_Stretch] = ()
) -> dict[str, Any]:
    """Without `stretches`, all tokens count as the first one's policy's."""
    versions, start = Counter[int](), 0
    for length, version, _ in stretches or [_Stretch(len(mask), row["version_start"], None)]:
        if version is not None and (trained := sum(mask[start : start + length])):
            versions[version] += trained
        start += length
    return {"id": row["rollout_id"], "reward": row["reward"], "versions": versions}
