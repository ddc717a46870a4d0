import itertools
import json
from pathlib import Path

import pytest

from rollmill.pipeline.curriculum.filter import mark_group
from rollmill.pipeline.hashing import stable_hash
from rollmill.pipeline.recipe.schema import FilterSettings
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.writer import RunWriter
from rollmill.schemas.records import Rollout
from support.runs import read


@pytest.fixture
def make_run(cli):
    """A group is (prompt, replies) or (prompt, replies, columns). A reply is (text, score) or
    (text, score, columns), and a score of None is a failure."""

    def make(groups, name="run", band=None, model="some/model"):
        Path(name).mkdir()
        recipe = {"env": {"name": "math"}, "policy": {"model": model}, "train": {}}
        description = {"format_version": 1, "run_id": name, "command": "generate"}
        description |= {"model_revision": None, "tokenizer_hash": None, "recipe_name": "math"}
        description |= {"recipe": recipe | {"filter": band or {}}}
        Path(name, "run.json").write_text(json.dumps(description))
        writer = RunWriter(RunFolder(Path(name).absolute()))
        for seq, group in enumerate(groups):
            rows = _group(name, seq, *group)
            mark_group(rows, FilterSettings(**band or {}))
            writer.commit(rows)
        writer.close()

    return make


def _verdict(score):
    if score is None:
        return {"status": "scorer_error"}
    return {"score": score, "reward": score, "correct": score == 1}


def _group(run, seq, prompt, replies, shared=None):
    messages = [{"role": "user", "content": prompt}]
    columns = dict.fromkeys(("task_id", "task_hash", "prompt_hash"), stable_hash(messages))
    columns |= {"prompt": messages, "task_prompt": messages, "task_index": seq, "group_seq": seq}
    columns |= {"run_id": run, "group_id": f"{run}-{seq}", "group_size": len(replies)}
    columns |= {"env": "math", "round": 0, "finish_reason": "stop"} | (shared or {})
    return [
        Rollout(
            **columns | _verdict(score) | (own[0] if own else {}),
            rollout_id=f"{run}-{seq}-{index}",
            sample_index=index,
            completion=text,
        )
        for index, (text, score, *own) in enumerate(replies)
    ]


@pytest.fixture
def curated(cli):
    """The rows that curating `run` with these arguments gives."""
    names = (f"curated-{number}" for number in itertools.count())

    def curate(*arguments):
        cli("curate", "run", *arguments, "--out", out := next(names))
        return read(out)

    return curate


@pytest.fixture
def removed(curated):
    """The reason of each removed row, by "GROUP-SAMPLE"."""
    return lambda *arguments: {
        f"{row['group_seq']}-{row['sample_index']}": row["drop_reason"]
        for row in curated(*arguments)
        if row["removed"]
    }
