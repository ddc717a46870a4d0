"""Named steps of a command, and the wrappers that inject a fault at one of them."""

import inspect
import itertools
import os
import pkgutil
import re
import traceback
from dataclasses import dataclass
from pathlib import Path

_APPEND = "rollmill.pipeline.store.journal:SegmentWriter.append"
_RUN, _TRAINING = "rollmill.pipeline.run", "rollmill.pipeline.training"
_ROLLOUTS = "rollmill.pipeline.rollouts"
_BATCH = "rollmill.pipeline.engines.batch"
_EPISODE_JOURNAL = f"{_ROLLOUTS}.transcript:EpisodeJournal"
_ADAPTER = "rollmill.pipeline.engines.vllm.adapters:Adapter"
_WRITER = "rollmill.pipeline.store.writer:RunWriter"
_POLICY = r"policies/(?!0000)\d{4}$"


@dataclass(frozen=True)
class Step:
    function: str
    when: str
    """`before` or `after` a call; or it writes only a part, which ends in `cut` or `zeros`."""
    path: str = ""
    """Only calls that are given a path that matches this."""
    inside: str = ""
    """Only calls below this function."""
    latest: int = 3
    """The kill comes at one of this many first calls."""
    follows: str = ""
    """Only a resume after a kill at that step gets here."""


def _around(name, function, **fields):
    return {f"{name}, {when}": Step(function, when, **fields) for when in ("before", "after")}


JOURNALLING = {
    "run.json, half written": Step("pathlib:Path.write_text", "cut", r"run\.json", latest=1),
    **_around("run.json is moved in", "os:replace", path=r"run\.json$", latest=1),
    **_around("a frame is appended", _APPEND, latest=6),
    "a frame, half written": Step(_APPEND, "cut", latest=6),
    "a frame, ending in zeros": Step(_APPEND, "zeros", latest=6),
    "a segment is begun": Step(_APPEND.replace("append", "__init__"), "after"),
    "notes are carried over, half written": Step(
        _APPEND, "cut", inside=f"{_WRITER}._start_segment", latest=2
    ),
    **_around(
        "a resume deletes an old segment",
        "os:unlink",
        path=r"\.journal$",
        inside=f"{_WRITER}._recover",
        latest=1,
        follows="a frame is appended, after",
    ),
    "the last seal, before": Step(f"{_ROLLOUTS}.budget:BudgetTracker.close", "after", latest=1),
}
SEALING = {
    "Parquet, without its footer": Step("pyarrow.parquet:ParquetWriter.close", "before"),
    **_around("tasks are moved in", "os:replace", path=r"tasks/.*\.parquet$", latest=2),
    **_around("rollouts are moved in", "os:replace", path=r"rollouts/.*\.parquet$", latest=2),
    "the manifest, half written": Step("pathlib:Path.write_text", "cut", r"manifest\.json"),
    **_around("the manifest is moved in", "os:replace", path=r"manifest\.json$"),
    **_around("a sealed segment is deleted", "os:unlink", path=r"\.journal$"),
}
SCORING = {
    **_around("a group is scored", f"{_ROLLOUTS}.scorer:score_replies", latest=20),
    **_around("a group is stored", f"{_RUN}.context:RunContext.store_group", latest=20),
}
JUDGING = {
    **_around("the judge is asked", f"{_ROLLOUTS}.judge_client:GroupJudgeClient._send", latest=100),
    "a verdict is read": Step(
        f"{_ROLLOUTS}.judge_client:GroupJudgeClient.ask", "after", latest=100
    ),
    **_around("judgements are moved in", "os:replace", path=r"judgements/.*\.parquet$", latest=2),
}
PLAYING = {
    **_around("a turn is journalled", f"{_EPISODE_JOURNAL}.add_turn", latest=100),
    **_around("an answer is journalled", f"{_EPISODE_JOURNAL}.add_observation", latest=100),
    **_around("an ending is journalled", f"{_EPISODE_JOURNAL}.add_ending", latest=10),
    **_around("a tool is called", f"{_ROLLOUTS}.episode:EpisodeRunner._call_tool", latest=50),
}
CHECKPOINTING = {
    "the job is described, half written": Step(
        "pathlib:Path.write_text", "cut", r"job\.json", latest=1
    ),
    **_around("log-probabilities are recorded", f"{_TRAINING}.logprob_store:LogprobStore.add"),
    "an update is made": Step(f"{_TRAINING}.train_state:TrainState.step", "after"),
    "a checkpoint, half written": Step("torch:save", "cut", "checkpoints/"),
    **_around(
        "a checkpoint is moved in",
        "os:replace",
        path=r"/step-\d+$",
        inside="rollmill.pipeline.durable:publish",
    ),
    "an old checkpoint is hidden": Step("os:replace", "after", r"\.removed$", latest=1),
    "a checkpoint is read": Step(
        f"{_TRAINING}.train_state:TrainState.restore",
        "after",
        latest=1,
        follows="a checkpoint is moved in, after",
    ),
    "a policy, half written": Step("torch:save", "cut", "policies/", latest=1),
    **_around("a policy is moved in", "os:replace", path=_POLICY, latest=1),
    "checkpoints are cleared, in part": Step(
        "shutil:rmtree", "after", r"/step-\d+$", inside=f"{_TRAINING}.checkpoints:clear", latest=1
    ),
}
LOADING = {
    **_around("the starting policy is copied", "os:replace", path="policies/0000$", latest=1),
    **_around("a policy is loaded", f"{_ADAPTER}._load_on", latest=2),
    "the old policy is unloaded": Step(f"{_ADAPTER}.unload", "after", latest=1),
    "a round's groups are sealed": Step(f"{_RUN}.generate:summarise_round", "before", latest=1),
    "an evaluation is sealed": Step(f"{_RUN}.evaluate:EvaluationSampler.sample", "after", latest=1),
    **_around("a round is marked finished", f"{_RUN}.rounds:Rounds.finish", latest=1),
}
BATCHING = {
    **_around("a batch is recorded", f"{_BATCH}.ledger:Ledger.add"),
    "a batch is uploaded": Step(f"{_BATCH}.client:BatchClient.upload", "after"),
    **_around("a batch is created", f"{_BATCH}.client:BatchClient.create"),
    **_around("results are recorded", f"{_BATCH}.ledger:Ledger.add_results"),
    **_around("a batch is charged", f"{_ROLLOUTS}.budget:BudgetTracker.charge_batch"),
    **_around("a batch's file is deleted", f"{_BATCH}.client:BatchClient.delete"),
    **_around("stored results are dropped", f"{_BATCH}.ledger:Ledger.forget_groups", latest=1),
}
BEFORE_WRITING = {
    "run.json": Step("pathlib:Path.write_text", "before", r"run\.json"),
    "Parquet": Step("pyarrow.parquet:ParquetWriter.__init__", "before"),
    "the manifest": Step("pathlib:Path.write_text", "before", r"manifest\.json"),
    "a training's job": Step("pathlib:Path.write_text", "before", r"job\.json"),
    "a checkpoint": Step("torch:save", "before", "checkpoints/"),
    "a policy": Step("torch:save", "before", "policies/"),
}
"""Where a disk is filled."""
STEPS = JOURNALLING | SEALING | SCORING | JUDGING | PLAYING
STEPS |= CHECKPOINTING | LOADING | BATCHING | BEFORE_WRITING


def inject(step, nth, share, fail):
    """Calls `fail` at the step's nth call. A torn write keeps `share` of its bytes."""
    module, _, dotted = step.function.partition(":")
    owner_name, _, name = dotted.rpartition(".")
    owner = pkgutil.resolve_name(f"{module}:{owner_name}")
    original, calls = getattr(owner, name), itertools.count(1)
    caller = step.inside and pkgutil.resolve_name(step.inside).__code__

    def is_due(arguments):
        paths = [str(one) for one in arguments if isinstance(one, Path | str)]
        if step.path and not any(re.search(step.path, path) for path in paths):
            return False
        callers = (frame.f_code for frame, _ in traceback.walk_stack(None))
        return (not caller or caller in callers) and next(calls) == nth

    def wrapper(*arguments, **options):
        if not is_due(arguments):
            return original(*arguments, **options)
        if step.when == "before":
            fail()
            return original(*arguments, **options)
        start = arguments[0].size if step.function == _APPEND else 0
        result = original(*arguments, **options)
        if step.when != "after":
            _tear(_written_file(step, arguments), start, share, zeros=step.when == "zeros")
        fail()
        return result

    async def async_wrapper(*arguments, **options):
        due = is_due(arguments)
        if due and step.when == "before":
            fail()
        result = await original(*arguments, **options)
        if due and step.when == "after":
            fail()
        return result

    setattr(owner, name, async_wrapper if inspect.iscoroutinefunction(original) else wrapper)


def _written_file(step, arguments):
    if step.function == _APPEND:
        return Path(arguments[0]._file.name)
    return next(one for one in arguments if isinstance(one, Path))


def _tear(file, start, share, *, zeros):
    end = file.stat().st_size
    os.truncate(file, start + int(share * (end - start)))
    if zeros:  # as after a power cut, when the size reached the disk and the data did not
        os.truncate(file, end)
