"""What a command's models and its trainer need of GPUs: how many for a copy, and how much work."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import pyarrow.parquet as pq

from rollmill.pipeline.engines.allocation import Demand
from rollmill.pipeline.engines.placement import saves_memory
from rollmill.pipeline.envs.base import Environment
from rollmill.pipeline.evaluation.held_out import EvaluationSet
from rollmill.pipeline.models.identity import PinnedModel
from rollmill.pipeline.models.memory import ModelSize, model_size
from rollmill.pipeline.models.policy import Policy
from rollmill.pipeline.recipe.engine import AuxiliarySettings, EngineSettings, JudgeSettings
from rollmill.pipeline.recipe.schema import Recipe
from rollmill.pipeline.recipe.server_args import CONTEXT, ServerArgs
from rollmill.pipeline.run.row_queue import file_of
from rollmill.pipeline.store.run_settings import Invocation
from rollmill.pipeline.store.sources import RunSource, open_location, rollout_files

# Worked out on paper for Qwen3-4B on an H100. Other models count by the size of their weights.
_REFERENCE_WEIGHTS = 8e9
_SAMPLED_S, _PER_TOKEN_OF_REPLY_S = 5e-5, 5e-8  # a token costs more in a longer reply
_PREFILLED_S, _TRAINED_S = 1 / 30_000, 1 / 8_000
_SHARE_KEPT, _SHARE_OF_LIMIT, _PROMPT_TOKENS = 0.6, 0.25, 200

# Another GPU is taken only for this much of each.
_LEAST_WORK_S, _LEAST_REPLIES, _LEAST_ROWS_PER_UPDATE = 60, 32, 4
_LEAST_WEIGHTS = 5e8  # one copy of a smaller model is as fast as rollmill can feed it

_MANY_ROWS, _BYTES_PER_ROW, _FILES_COUNTED = 10**6, 2000, 8
_USEFUL_SEQUENCES = 4
_SERVER_SHARE, _SERVER_ACTIVATIONS = 0.85, 2 << 30


@dataclass(frozen=True)
class ExpectedWork:
    """What a command is expected to do."""

    replies: float
    """In a round."""
    trained: float
    """Rows in a round."""
    longest: int
    """The tokens that a rollout may sample."""
    rounds: int = 1

    @property
    def tokens(self) -> float:
        """Of a usual rollout."""
        return self.longest * _SHARE_OF_LIMIT


def longest_rollout(recipe: Recipe, env: Environment | None) -> int:
    """Prompts and tools' results come on top, but their lengths are not known yet."""
    turns = 1 if env is None or env.is_single_turn else recipe.env.max_turns
    limits = recipe.env.max_sampled_tokens, recipe.env.max_episode_tokens
    return min(filter(None, [turns * recipe.sampling.max_tokens, *limits]))


def expected_work(
    invocation: Invocation,
    recipe: Recipe,
    env: Environment | None,
    held_out: Callable[[], EvaluationSet],
) -> ExpectedWork:
    command, longest = invocation.command, longest_rollout(recipe, env)
    if command in ("train", "rescore"):
        rows = _stored_rows(invocation.parents)
        return ExpectedWork(rows, rows, longest)
    if command == "evaluate":
        return ExpectedWork(len(held_out().tasks) * held_out().samples, 0, longest)
    if command in ("score", "calibrate"):
        source = recipe.labels if command == "calibrate" else getattr(recipe.env, "tasks", None)
        path = Path(source.path if source else "")
        return ExpectedWork(
            path.stat().st_size / _BYTES_PER_ROW if path.is_file() else 0, 0, longest
        )
    groups: float = recipe.group_limit
    if command == "generate" and not recipe.groups and env and (file := file_of(env)):
        file.read_opening()
        groups = _MANY_ROWS if file.is_large else len(file.row_numbers)
    if recipe.keep:
        groups = min(groups, recipe.keep / _SHARE_KEPT)
    replies = groups * recipe.sampling.group_size
    return ExpectedWork(
        replies, replies * _SHARE_KEPT, longest, recipe.rounds if command == "run" else 1
    )


def model_demand(
    roles: dict[str, EngineSettings],
    model: PinnedModel,
    work: ExpectedWork,
    memory: int,
    available: int,
) -> Demand:
    """Of the roles that use the same servers. There are `available` GPUs of `memory` bytes."""
    first = next(iter(roles.values()))
    size = model_size(model, ServerArgs(first.server.args).value("--dtype") or first.dtype)
    weights = size.weights if size else int(_REFERENCE_WEIGHTS)
    per_reply = sum(_seconds_per_reply(role, settings, work) for role, settings in roles.items())
    seconds = work.replies * per_reply * weights / _REFERENCE_WEIGHTS
    if not first.starts_vllm:
        return Demand(seconds, weights=weights)
    width = max(_gpus_per_server(own, size, work, memory, available) for own in roles.values())
    most = min(_worth(seconds, work, weights) // width, work.replies // _LEAST_REPLIES)
    return Demand(seconds, width, most=max(1, int(most)), weights=weights)


def trainer_demand(
    recipe: Recipe, model: PinnedModel, work: ExpectedWork, memory: int, available: int
) -> Demand:
    """`least` is above 1 where the model must be sharded."""
    from rollmill.pipeline.models.loading import context_length
    from rollmill.pipeline.training.memory import Workload, shards_needed
    from rollmill.pipeline.training.networks import meta_policy

    settings = recipe.train
    network, dtype = meta_policy(model, Policy(0, ""), settings)
    weights = 2 * network.num_parameters()
    tokens = work.trained * settings.epochs * (_PROMPT_TOKENS + work.tokens)
    seconds = tokens * _TRAINED_S * weights / _REFERENCE_WEIGHTS
    longest = min(work.longest, context_length(network) or work.longest)
    load = Workload(longest, settings.rollouts_per_update, repeats=True)
    least = 1
    if settings.parallel != "ddp":
        least = shards_needed(network, settings, load, dtype, memory, available)
    rows = min(work.trained, settings.rollouts_per_update)
    most = min(_worth(seconds, work, weights), rows // _LEAST_ROWS_PER_UPDATE)
    return Demand(seconds, least=least, most=max(least, int(most)), weights=weights)


def _worth(seconds: float, work: ExpectedWork, weights: int) -> float:
    """In GPUs."""
    return min(seconds * work.rounds / _LEAST_WORK_S, weights / _LEAST_WEIGHTS)


def _seconds_per_reply(role: str, settings: EngineSettings, work: ExpectedWork) -> float:
    def sampling(tokens: float) -> float:
        return tokens * (_SAMPLED_S + tokens * _PER_TOKEN_OF_REPLY_S)

    if role == "policy":
        return sampling(work.tokens)
    seconds = (_PROMPT_TOKENS + work.tokens) * _PREFILLED_S
    only_reads = isinstance(settings, JudgeSettings) and settings.reads_probabilities
    if isinstance(settings, AuxiliarySettings) and not only_reads:
        seconds += sampling(settings.max_tokens * _SHARE_OF_LIMIT)
    return seconds


def _gpus_per_server(
    settings: EngineSettings,
    size: ModelSize | None,
    work: ExpectedWork,
    memory: int,
    available: int,
) -> int:
    """The fewest that hold the weights and a useful KV cache, unless the arguments say."""
    args = ServerArgs(settings.server.args)
    if size is None or args.sets_parallelism() or saves_memory(args):
        return args.gpu_count()
    context = args.context() or (0 if CONTEXT in args.names else size.context)
    longest = min(_PROMPT_TOKENS + work.longest, context or size.context)
    cache = size.cache_per_token * max(context, _USEFUL_SEQUENCES * longest)
    room = (args.memory_share() or _SERVER_SHARE) * memory - _SERVER_ACTIVATIONS
    # Powers of 2, since the feed-forward layers and the vocabulary must divide too.
    widths = [1 << n for n in range(available.bit_length()) if size.heads % 2**n == 0]
    # With more GPUs than heads for keys and values, each GPU has a copy of one.
    fitting = (n for n in widths if size.weights / n + cache / min(n, size.kv_heads) <= room)
    return next(fitting, widths[-1])


def _stored_rows(parents: Sequence[RunSource]) -> float:
    """From a few of the files, as each may be a request to the Hub."""
    files = [file for parent in parents for file in rollout_files(parent)]
    counts = []
    for file in files[:: len(files) // _FILES_COUNTED + 1]:
        with open_location(file.location) as stream:
            counts.append(pq.ParquetFile(stream).metadata.num_rows)
    return len(files) * sum(counts) / max(1, len(counts))
