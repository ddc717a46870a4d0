"""Two Ray workers that each start a real vLLM. test_on_ray.py runs this in namespaces."""

import shutil
from pathlib import Path

import pytest
import torch

from support import rounds
from support.random_policies import random_policy
from support.ray_nodes import ADDRESS, Node, enter_own_network, processes
from support.runs import journalled_segments, read, wait_until
from support.tiny_models import load_plain, make_model_for_vllm, plain_logprobs

pytestmark = pytest.mark.vllm

HAS_GPU = shutil.which("nvidia-smi") is not None
LATE_TASKS = """
import asyncio
import os
from pathlib import Path

from rollmill import Environment, Task, Verdict


class Late(Environment):
    def task(self, key):
        return Task(f"{key.split} {key.index}")

    async def prepare(self, task, key, judge_client):
        while key.index >= 2 and not Path(os.environ["RAY_TMPDIR"], "go").exists():
            await asyncio.sleep(0.1)
        return task

    def score(self, task, reply):
        return Verdict(sum(reply.text.encode()) % 2, given_answer=os.environ.get("NODE"))
"""


@torch.no_grad()
def gaps_to(network, row):
    given = plain_logprobs(network, row["prompt_token_ids"], row["completion_token_ids"])
    return (given - torch.tensor(row["logprobs"])).abs()


def test_replies_go_on_under_the_next_policy(tmp_path_factory, monkeypatch, caplog):
    enter_own_network()
    caplog.set_level("INFO", "rollmill")
    model = make_model_for_vllm(tmp_path_factory.mktemp("model"))
    monkeypatch.chdir(driver := tmp_path_factory.mktemp("driver"))
    nodes = [Node(number, driver, gpu="0") for number in (1, 2)]
    Path("late.py").write_text(LATE_TASKS)
    # Not the base: in a batch with an adapter, vLLM on a CPU gives it that adapter too.
    first = random_policy(model, driver, 1).folder
    args = ["--enforce-eager", *["--gpu-memory-utilization=0.2"] * HAS_GPU]
    policy = {"engine": "vllm", "model": str(model), "dtype": "float32", "adapter": str(first)}
    policy["server"] = {"args": args, "env": {"VLLM_CPU_KVCACHE_SPACE": "1"}}
    # So a group takes half a minute, which is far longer than a training.
    policy |= {"segment_tokens": 4, "requests_per_minute": 120}
    fields = {"env.name": "late.py", "ray.address": ADDRESS, "policy": policy, "max_staleness": 1}
    fields |= {"rounds": 2, "groups": 2, "sampling": {"group_size": 4, "max_tokens": 80}}
    fields |= {"train.device": "cpu", "train.lora_rank": 8, "train.learning_rate": 0.01}
    with rounds.opened("run", fields) as plan:
        plan._context.start_engines()
        wait_until(lambda: "ready, which makes 2" in caplog.text, 600)
        plan.generate(0)
        (nodes[0].temp.parent / "go").touch()
        wait_until(lambda: journalled_segments("run") >= 8)
        plan.train(0)
        plan.generate(1)
    wait_until(lambda: not processes("vllm.entrypoints") and not processes("VLLM::"), 60)

    networks = [load_plain(model, folder) for folder in (first, "run/policies/0001")]
    rows, to_own, to_other = read("run"), [], []
    for row in rows:
        gaps, start = [gaps_to(network, row) for network in networks], 0
        for segment in row["segments"]:
            part = slice(start, start := start + segment["length"])
            to_own.append(gaps[segment["version"]][part].max().item())
            to_other.append(gaps[1 - segment["version"]][part].max().item())
    mixed = [row for row in rows if row["version_start"] < row["version_end"]]
    print(
        f"\n{len(mixed)} of {len(rows)} replies have two policies. A segment's largest gap is at "
        f"most {max(to_own):.2g} to its own, and at least {min(to_other):.2g} to the other."
    )
    assert {row["given_answer"] for row in mixed} == {node.name for node in nodes}
    assert max(to_own) < (2e-2 if HAS_GPU else 1e-3) and min(to_other) > 10 * max(to_own)
