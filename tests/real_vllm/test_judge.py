"""A judge's verdicts from probabilities on a real vLLM. `make test-vllm` runs this."""

import json
from pathlib import Path

import pytest

from support.runs import read

pytestmark = pytest.mark.vllm


def test_it_gives_the_probabilities_of_the_embedded_judge(cli):
    pair = {"prompt": "Name a red fruit.", "chosen": "Cherry.", "rejected": "I like trains."}
    Path("pairs.jsonl").write_text(json.dumps(pair))
    command = ["calibrate", "philosophy", "--small", "--labels=pairs.jsonl"]
    command += ["--set=judge.dtype=float32"]
    cli(*command, "--out=embedded")
    server = {"args": ["--max-model-len", 1024, "--enforce-eager"]}
    server["env"] = {"VLLM_CPU_KVCACHE_SPACE": "1"}
    cli(
        *command,
        "--set=judge.engine=vllm",
        f"--set=judge.server={json.dumps(server)}",
        "--out=vllm",
    )

    def by_prompt(run, column):
        rows = read(run, "judgements")
        return {own["prompt"][0]["content"]: json.loads(own[column]) for own in rows}

    for column in ("reply", "verdict"):
        ours, theirs = by_prompt("embedded", column), by_prompt("vllm", column)
        print(f"\n{column}: {[*ours.values()]} on embedded, {[*theirs.values()]} on vLLM")
        assert len(ours) == 2 and ours.keys() == theirs.keys()
        assert all(theirs[prompt] == pytest.approx(own, abs=1e-4) for prompt, own in ours.items())
    first, second = (own["A"] for own in theirs.values())
    assert abs(first - second) > 1e-3  # so the comparison tells the two orders apart
