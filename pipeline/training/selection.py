"""Which stored rows each algorithm trains on. It needs no torch."""

from functools import reduce
from operator import and_

import polars as pl

from rollmill.pipeline.errors import InputError
from rollmill.pipeline.recipe.files import Tree, lookup
from rollmill.pipeline.recipe.training import TrainSettings

# Where a judge scored: the winners of a comparison, and the upper half of a rubric's scale.
PASSED = pl.col("correct").fill_null(
    pl.when(score_kind="relative")
    .then(pl.col("score") > 0)
    .when(score_kind="none")
    .then(True)
    .otherwise(pl.col("score") >= 0.5)
)
USABLE = {"removed": ~pl.col("removed"), "error": pl.col("status") == "ok"}
_KEPT = {"not_kept": pl.col("kept")}
_WROTE_MORE = ((pl.col("turns") > 1) | (pl.col("tool_call_count") > 0)).fill_null(False)
IS_EPISODE = _WROTE_MORE | pl.col("tools").is_not_null()
"""More than a plain answer: `completion` does not tell all that the model saw and wrote."""
_REPLY = pl.col("completion").str.strip_prefix(pl.col("prefill").fill_null(""))
_HAS_TEXT = {
    "no_text": pl.col("completion").is_not_null(),
    "empty": _REPLY.str.contains(r"\S") | _WROTE_MORE,
}
NOT_PRIMED = {"primed": pl.col("variant") != "primed"}
_IS_WHOLE = pl.col("finish_reason").ne_missing("length")
_SCORED = {"unscored": pl.col("score_kind") != "none"}
_IS_DRAW = pl.col("correct").is_null() & (pl.col("score_kind") == "relative")
_IS_DRAW &= pl.col("score") == 0
_FIELD = pl.element().struct.field
_NAME, _ARGUMENTS = (_FIELD("function").struct.field(name) for name in ("name", "arguments"))
_IS_OBJECT = _ARGUMENTS.str.json_path_match("$").is_not_null() & _ARGUMENTS.str.contains(r"^\s*\{")
_IS_MALFORMED = ~((_NAME != "") & _IS_OBJECT).fill_null(False)
_CALLS = pl.col("messages").list.eval(_FIELD("tool_calls").filter(_FIELD("role") == "assistant"))
_ENDS_ON_CALL = (pl.col("stop_reason") != "done") & (_CALLS.list.last().list.len() > 0)
_HAS_MALFORMED = _CALLS.list.eval(pl.element().list.eval(_IS_MALFORMED).list.any()).list.any()
_CALLS_WELL = {
    "malformed_call": ~_HAS_MALFORMED.fill_null(False),
    "ended_on_call": ~_ENDS_ON_CALL.fill_null(False),
}

CONDITIONS = {
    "grpo": USABLE | _KEPT | NOT_PRIMED,
    "distill": USABLE | _KEPT | NOT_PRIMED,
    "dpo": USABLE | _SCORED | _HAS_TEXT | _KEPT,
    # By each row's own verdict, so that a teacher who is always right still gives data.
    "sft": USABLE | _HAS_TEXT | {"cut_off": _IS_WHOLE, "not_passed": PASSED} | _CALLS_WELL,
    "kto": USABLE
    | _SCORED
    | _HAS_TEXT
    | {"no_verdict": PASSED.is_not_null() & ~_IS_DRAW, "cut_off": _IS_WHOLE | ~PASSED},
}
"""What a row must meet, each under the name of the reason for which it is left out otherwise."""
CHOSEN = {algo: reduce(and_, conditions.values()) for algo, conditions in CONDITIONS.items()}

_CALL_TEXT = _FIELD("tool_calls").list.eval(pl.concat_str(_NAME, _ARGUMENTS)).list.join("")
_TURN = pl.when(_FIELD("role") == "assistant").then(
    pl.concat_str(_FIELD("content"), _CALL_TEXT, ignore_nulls=True)
)
REPLIES = (
    pl.when(IS_EPISODE)
    .then(pl.col("messages").list.eval(_TURN).list.join("\n"))
    .otherwise("completion")
)
"""All that the model wrote, as one text. It has no ids of calls, which servers draw at random."""
_RANKED_BY = ("group_id", "rollout_id", "sample_index", "score", "reward")
PAIR_COLUMNS = (
    *(*_RANKED_BY, "prompt_hash", "task_hash", "variant"),
    *sorted({*REPLIES.meta.root_names()}),
)

_HAS_MASK = (pl.col("loss_mask").list.len() == pl.col("completion_token_ids").list.len()).fill_null(
    pl.col("turns").fill_null(1) <= 1  # all of a single reply was sampled
)


def _lacks_a_value_a_token(column: str) -> pl.Expr:
    values = pl.col(column)
    are_finite = values.list.eval(pl.element().is_finite().fill_null(False)).list.all()
    return (values.list.len() != pl.col("completion_token_ids").list.len()) | ~are_finite


_WITHOUT_TEACHER = {
    "have no teacher's log-probabilities. `rollmill generate` stores them if it is given "
    "--set teacher.model=NAME": pl.col("teacher_logprobs").is_null(),
    "have teacher_logprobs that do not match their tokens": (
        _lacks_a_value_a_token("teacher_logprobs")
    ),
}
_OTHER_DISTRIBUTION = {
    "have no log-probabilities": pl.col("logprobs").is_null(),
    "have log-probabilities that do not match their tokens": _lacks_a_value_a_token("logprobs"),
    "were held to a schema, which env.enforce_schema=false would not do": (
        pl.col("logprobs_mode") == "constrained"
    ),
    "were sampled greedily": pl.col("temperature") == 0,
    "were sampled with top-p or top-k": (pl.col("top_p") < 1) | pl.col("top_k").is_not_null(),
    "do not state their temperature, which `import` takes as --temperature": (
        pl.col("logprobs_mode").ne_missing("processed") & pl.col("temperature").is_null()
    ),
    "have raw log-probabilities, but were sampled at a temperature other than 1": (
        pl.col("logprobs_mode").ne_missing("processed") & pl.col("temperature").ne_missing(1)
    ),
}


def refuse_unfit_tokens(rows: pl.DataFrame, tokenizer_hash: str, settings: TrainSettings) -> None:
    """For GRPO and distillation."""
    on_text = "--algo sft or --algo dpo works on their text"
    no_tokens = pl.col("completion_token_ids").is_null() | pl.col("prompt_token_ids").is_null()
    unscored = pl.col("reward").is_null()
    faults = {"are unscored. --algo sft trains on them": unscored}
    if settings.algo == "distill":
        mixed = {"are unscored, so train.reward_weight must be 0": unscored}
        faults = _WITHOUT_TEACHER | (mixed if settings.reward_weight else {})
    faults |= {
        f"have no token ids, as `score` and the openai engine give none. {on_text}": no_tokens,
        f"have no prompt tokens. {on_text}": pl.col("prompt_token_ids").list.len() == 0,
        f"have no loss_mask that tells which tokens were sampled. {on_text}": ~_HAS_MASK,
        "come from a model with another tokenizer. Give the model that sampled them as --model; "
        f"or {on_text}": pl.col("tokenizer_hash") != tokenizer_hash,
    }
    if not settings.assume_on_policy:
        advice = f"{on_text}, and --set train.assume_on_policy=true accepts the bias"
        faults |= {f"{fault}. {advice}": test for fault, test in _OTHER_DISTRIBUTION.items()}
    for fault, test in faults.items():
        if count := rows.select(test.sum()).item():
            raise InputError(
                f"{settings.algo_name} cannot use these rows: at least {count} of them {fault}."
            )


def refuse_foreign_tokens(rows: pl.DataFrame, vocabulary_size: int, algo_name: str) -> None:
    """Rows that were imported without a model do not name their tokenizer."""
    unnamed = rows.filter(pl.col("tokenizer_hash").is_null())
    largest = pl.col("prompt_token_ids", "completion_token_ids").list.max().max()
    if (token := unnamed.select(pl.max_horizontal(largest)).item() or 0) >= vocabulary_size:
        raise InputError(
            f"{algo_name} cannot use these rows: the model has no token {token}. Give the model "
            "that sampled them as --model; or --algo sft or --algo dpo works on their text."
        )


def template_of(description: Tree) -> tuple[object, object]:
    """Equal for runs that render a conversation alike."""
    arguments = lookup(description, "recipe.policy.chat_template_kwargs")
    return description.get("template_hash"), arguments or {}


def for_pairing(rows: pl.DataFrame) -> pl.DataFrame:
    """Of PAIR_COLUMNS. Hashes stand in for texts, so that millions of rows fit in memory."""
    return rows.select(
        *_RANKED_BY,
        pl.col("prompt_hash").hash(),
        replies=REPLIES.hash(),
        # The tasks of a game share their prompt, and differ in what the model has to find out.
        # A file's pair is a task by itself, so that none is left out for sharing a prompt.
        episode_task=pl.when(variant="pair")
        .then(pl.col("group_id").hash())
        .when(IS_EPISODE)
        .then(pl.col("task_hash").hash()),
    )


def candidate_pairs(rows: pl.DataFrame, min_margin: float) -> pl.DataFrame:
    """Each group's best row against its worst, its second best against its second worst, and on.

    `rows` come from `for_pairing`. The margin is in `score`, so a bonus or a length penalty alone
    makes no pair. Rows pair only under one prompt, which those of an imported group need not share.
    """
    same_prompt = ("group_id", "prompt_hash")
    order = ("group_id", "score", "reward", "sample_index")
    ranked = rows.sort(order, descending=[False, True, True, False])
    ranked = ranked.with_columns(place=pl.int_range(pl.len()).over(same_prompt))
    from_below = ranked.with_columns(place=pl.col("place").reverse().over(same_prompt))
    margin = pl.col("score") - pl.col("score_rejected")
    return (
        ranked.join(
            from_below, on=[*same_prompt, "place"], suffix="_rejected", maintain_order="left"
        )
        .filter(margin > 0, margin >= min_margin - 1e-9)
        .filter(pl.col("replies") != pl.col("replies_rejected"))
        .select(
            "place",
            task=pl.coalesce("episode_task", "episode_task_rejected", "prompt_hash"),
            chosen="rollout_id",
            rejected="rollout_id_rejected",
            margin=margin,
        )
    )


def best_pairs(candidates: pl.DataFrame, per_task: int) -> pl.DataFrame:
    """A task may have several groups, in several runs; its widest margins are taken."""
    ranked = candidates.sort("margin", "place", descending=[True, False], maintain_order=True)
    return ranked.filter(pl.int_range(pl.len()).over("task") < per_task)
