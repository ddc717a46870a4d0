"""What is published of a removed row: its numbers, so that figures about sampling stay true."""

import polars as pl
import pyarrow as pa

from rollmill.pipeline.store.sampled import UNPUBLISHED_TASK

# A text column that is not listed here stays private.
_LABELS = {
    *("run_id", "rollout_id", "group_id", "parent_rollout_id", "judgement_id", "rollout_ids"),
    *("env", "source", "variant", "engine", "model", "tokenizer_hash", "logprobs_mode"),
    *("policy_id", "finish_reason", "status", "score_kind", "drop_reason", "role", "kind"),
}
_OF_THE_TASK = ("task_id", "task_hash", "prompt_hash")
_EMPTY: dict[str, object] = {"prompt": [], "task_prompt": [], "prefill": "", "metadata": "{}"}
# These two may quote the reply, unless they are one of a few words.
_FORMAT_ERROR = pl.col("format_error").str.replace(r"(?s)\A(?:.*[^a-z_].*|.{33,})\z", "other")
_VERDICT = pl.when(pl.col("verdict").is_in(['"A"', '"B"'])).then("verdict")


def without_text(batch: pa.RecordBatch, of_published_task: pa.Array | None) -> pa.RecordBatch:
    """For rollouts, or, without `of_published_task`, judgements."""
    if of_published_task is None:
        changed = pl.DataFrame(batch.select(["verdict"])).select(_VERDICT)
    else:
        task = pl.when(pl.Series(of_published_task)).then(pl.col(*_OF_THE_TASK))
        rows = pl.DataFrame(batch.select([*_OF_THE_TASK, "format_error"]))
        changed = rows.select(task.otherwise(pl.lit(UNPUBLISHED_TASK)), _FORMAT_ERROR)
    columns = []
    for field, column in zip(batch.schema, batch.columns, strict=True):
        if field.name in changed:
            column = changed[field.name].rechunk().to_arrow().cast(field.type)
        elif field.name not in _LABELS and not pa.types.is_primitive(field.type):
            column = pa.array([_EMPTY.get(field.name)] * len(batch), field.type)
        columns.append(column)
    return pa.record_batch(columns, schema=batch.schema)
