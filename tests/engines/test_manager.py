"""How engines and the trainer share GPUs. Scripted servers stand in for those that we start."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import pairwise
from types import SimpleNamespace

import pytest

from rollmill.pipeline.engines import devices, placement
from rollmill.pipeline.engines.base import LaunchPlan
from rollmill.pipeline.engines.manager import EngineManager
from rollmill.pipeline.engines.vllm import launcher
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.event_loop import EventLoop
from rollmill.pipeline.models import gpus
from rollmill.pipeline.models.memory import ServingMemory
from rollmill.pipeline.models.policy import Policy
from rollmill.pipeline.recipe.engine import EngineSettings
from support.random_policies import random_policy, request
from support.runs import wait_until
from support.tiny_models import make_tokenizer

BASE = Policy(0, "base")


@pytest.fixture
def rig(new_server, tiny_model, tmp_path, monkeypatch):
    """A machine with GPUs. `started` has each server, with its arguments and environment."""
    loop, started, model = EventLoop(), [], str(tiny_model())

    def start(name, command, *, log, env):
        server = new_server(dict(pairwise(command("")))["--model"], make_tokenizer())
        server.given, server.env = dict(pairwise(command("socket"))), env("folder")
        server.dev_mode = "VLLM_SERVER_DEV_MODE" in server.env
        server.wait_until_ready = server.raise_if_dead = lambda *_: None
        started.append(server)
        return server

    def engines(roles, **plan):
        settings = {role: EngineSettings(**{"model": model} | own) for role, own in roles.items()}
        return EngineManager(settings, loop, cleanup, logs=tmp_path / "logs", **plan)

    monkeypatch.setattr(launcher, "PrivateServer", start)
    monkeypatch.setattr(devices, "has_cuda", lambda: True)
    monkeypatch.setattr(gpus, "find_gpus", list)
    monkeypatch.setenv("ROLLMILL_VLLM_PYTHON", "sh")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with ExitStack() as cleanup:
        cleanup.callback(loop.close)
        yield SimpleNamespace(engines=engines, started=started, run=loop.run)


def vllm(*gpus, args=(), **settings):
    return {"engine": "vllm", "server": {"gpus": gpus, "args": args}, **settings}


def other(*gpus, dtype="float16", **settings):
    """A model that cannot use the policy's server."""
    return vllm(*gpus, dtype=dtype, **settings)


@pytest.mark.parametrize(
    ("roles", "trainer", "take_turns", "turns", "shares"),
    [
        ([vllm()], [], None, False, [None]),
        ([vllm()], ["cpu"], None, False, [None]),
        ([vllm("1,2")], ["cuda:0"], None, False, [None]),
        ([vllm("0", "1")], ["auto"], False, False, ["0.450", None]),
        ([vllm(), other()], ["cuda"], False, False, ["0.300", "0.300"]),
        ([vllm(), vllm()], ["cuda"], False, False, ["0.450"]),
        (
            [vllm(args=["--gpu_memory_utilization", "0.6"]), other()],
            [],
            None,
            False,
            [None, "0.300"],
        ),
        ([vllm(args=["-tp", "2"])], ["cuda:1"], None, True, ["0.850"]),
        ([vllm()], ["auto"], None, True, ["0.850"]),
        ([vllm(), other(), vllm("1")], ["auto"], None, True, ["0.425", "0.425", None]),
        ([vllm("1,2")], ["cuda:0", "cuda:2"], None, True, ["0.850"]),
    ],
)
def test_a_shared_gpus_memory_is_split(rig, roles, trainer, take_turns, turns, shares):
    roles = dict(zip(("policy", "judge", "rewriter"), roles, strict=False))
    engines = rig.engines(roles, trainer_devices=trainer, take_turns=take_turns)
    for role in roles:
        engines.ready(role)
    assert engines.takes_turns == turns
    assert [server.given.get("--gpu-memory-utilization") for server in rig.started] == shares
    sleepers = [turns and share is not None for share in shares]
    assert ["--enable-sleep-mode" in server.given for server in rig.started] == sleepers
    assert [server.dev_mode for server in rig.started] == sleepers
    with engines.asleep():
        assert [server.asleep for server in rig.started] == sleepers


def test_turns_are_taken_only_on_a_gpu_that_is_really_shared(rig, server, monkeypatch):
    def takes_turns(policy):
        return rig.engines({"policy": policy}, trainer_devices=["auto"]).takes_turns

    assert takes_turns({"engine": "embedded"})
    assert not takes_turns({"engine": "embedded", "device": "cuda:1"})
    assert not takes_turns({"engine": "vllm", "base_url": server.url})
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,0")
    assert takes_turns(vllm()) and takes_turns(vllm("3")) and not takes_turns(vllm("0"))
    monkeypatch.setattr(devices, "has_cuda", lambda: False)
    assert not takes_turns(vllm()) and not takes_turns({"engine": "embedded"})


def test_only_the_policys_server_is_opened_for_whole_weights(rig):
    engines = rig.engines(
        {"policy": vllm("0"), "judge": vllm("1")}, whole_weights=True, overlaps=True
    )
    engines.expect(BASE, rank=8)
    engines.ready("policy")
    engines.ready("judge")
    assert [(s.dev_mode, s.given.get("--max-loras")) for s in rig.started] == [
        (True, "2"),
        (False, None),
    ]


@pytest.mark.parametrize("first", ["policy", "judge"])
def test_one_model_has_one_server_and_the_judge_gets_the_base(rig, tiny_model, tmp_path, first):
    roles = {
        "policy": vllm(args=["--max-model-len", "300", "--enforce-eager"]),
        "judge": vllm(args=["--max-model-len=1K"]),
    }
    engines = rig.engines(roles, trainer_devices=["auto"])
    engines.expect(BASE, rank=8)
    engines.ready(first)
    [server] = rig.started
    assert (server.given["--max-model-len"], server.given["--max-lora-rank"]) == ("1K", "8")
    assert "--enforce-eager" in server.given
    with engines.asleep():
        assert server.asleep
    trained = random_policy(tiny_model(), tmp_path, 1)
    policy, judge = engines.ready("policy", trained), engines.ready("judge")
    assert (policy.context_length, judge.context_length) == (300, 1024)
    rig.run(policy.sample(request(1)))

    async def slowly(*_):
        await asyncio.sleep(0.05)

    server.intercept = slowly
    with ThreadPoolExecutor() as threads:
        judging = threads.submit(rig.run, judge.sample(request(2)))
        wait_until(lambda: server.bodies[-1]["seed"] == 2)
        with engines.asleep():
            assert server.asleep and judging.result()
    assert [server.sampled_with[seed][1] for seed in (1, 2)] == [str(trained.folder), None]
    assert server.steered == [("sleep", 0), ("wake_up", 0), ("sleep", 0)]
    assert len(rig.started) == 1


def test_a_judge_has_its_own_server_where_it_would_not_get_the_model_it_names(rig, monkeypatch):
    def servers(policy, rank=None, **plan):
        rig.started.clear()
        engines = rig.engines({"policy": policy, "judge": vllm()}, **plan)
        engines.expect(BASE, rank)
        engines.ready("policy"), engines.ready("judge")
        return len(rig.started)

    assert servers(vllm(args=["-q", "fp8"])) == servers(vllm(), whole_weights=True) == 2
    monkeypatch.setattr(devices, "has_cuda", lambda: False)
    assert (servers(vllm()), servers(vllm(), rank=8)) == (1, 2)


@pytest.mark.parametrize(("rank", "ranks"), [(None, ["16"]), (64, ["16", "64"])])
def test_a_teacher_shares_the_policys_server_unless_it_has_an_adapter(rig, tmp_path, rank, ranks):
    worker = rig.engines({"policy": vllm(), "teacher": vllm()})
    policy_plan = LaunchPlan(tmp_path, adapter_rank=16, teacher_rank=rank)
    worker.ready_as(policy_plan, BASE)
    worker.ready_as(LaunchPlan(tmp_path, role="teacher", policy_plan=policy_plan), BASE)
    assert [server.given["--max-lora-rank"] for server in rig.started] == ranks


def test_a_worker_shares_a_server_by_the_drivers_plans(rig, tmp_path):
    worker = rig.engines({"policy": vllm(), "judge": vllm()})
    policy_plan = LaunchPlan(tmp_path, adapter_rank=16)
    worker.ready_as(LaunchPlan(tmp_path, role="judge", policy_plan=policy_plan), BASE)
    worker.ready_as(policy_plan, BASE)
    assert [server.given["--max-lora-rank"] for server in rig.started] == ["16"]


@pytest.fixture
def sized(rig, monkeypatch):
    """Two 80 GiB GPUs. A model has 8 GiB, or in float16 60, and 1 GiB for 1,000 tokens."""

    def memory(model, *, dtype, tokens, tensor_parallel):
        weights, cache = 60 if dtype == "float16" else 8, (tokens or 40_000) // 1000
        return ServingMemory(*((size << 30) // tensor_parallel for size in (weights, cache)))

    found = [gpus.Gpu(str(n), f"GPU-{n}", "H100", 80 << 30) for n in range(2)]
    monkeypatch.setattr(gpus, "find_gpus", lambda: found)
    monkeypatch.setattr(placement, "serving_memory", memory)
    return rig


def test_a_large_judge_gets_the_larger_part_of_a_gpu(sized):
    short = ["--max-model-len", "1k"]
    engines = sized.engines({"policy": vllm(args=short), "judge": other(args=short)})
    engines.ready("policy"), engines.ready("judge")
    shares = [float(server.given["--gpu-memory-utilization"]) for server in sized.started]
    assert shares == [10 / 80, 62 / 80] and engines.gpu_shares() == {"0": pytest.approx(0.9)}


@pytest.mark.parametrize(
    ("policy", "judge", "named"),
    [
        (vllm(), other(), "72.0 GiB for the policy and the judge.*lower --max-model-len in"),
        (other(args=["--max-model-len=1"]), other(args=["--seed=1"]), "policy.server.gpus"),
        (vllm(args=["--gpu-memory-utilization=0.9"]), other(), "utilization in policy.server.args"),
        (vllm("1"), other(), "has 73.6 GiB for the judge.*lower --max-model-len in judge.server"),
        (vllm(args=["-tp", "4"]), None, "policy.server.args asks for a server on 4 GPUs"),
        (vllm("0", "1", args=["-tp", "2"]), None, "one entry of policy.server.gpus"),
    ],
)
def test_what_does_not_fit_is_refused_before_any_server_starts(sized, policy, judge, named):
    engines = sized.engines({"policy": policy} | ({"judge": judge} if judge else {}))
    with pytest.raises(InputError, match=named):
        engines.ready("policy")
    assert not sized.started


@pytest.mark.parametrize(
    ("policy", "tensor_parallel"),
    [
        (other(args=["--tensor-parallel-size", "2"]), "2"),
        (other("0,1"), "2"),
        (other("0,1", args=["-pp", "2"]), "1"),
    ],
)
def test_a_model_too_large_for_one_gpu_fits_two(sized, policy, tensor_parallel):
    sized.engines({"policy": policy}).ready("policy")
    assert sized.started[0].given["--tensor-parallel-size"] == tensor_parallel


def test_a_started_server_reaches_loopback_without_the_proxy(rig, monkeypatch):
    monkeypatch.delenv("no_proxy", raising=False)
    monkeypatch.setenv("NO_PROXY", ".corp")
    rig.engines({"policy": vllm()}).ready("policy")
    [server] = rig.started
    assert server.env["no_proxy"] == server.env["NO_PROXY"] == ".corp,localhost,127.0.0.1"


def test_a_judge_cannot_share_the_server_that_gets_whole_weights(rig, server):
    policy = {"engine": "vllm", "base_url": server.url}
    judge = {"engine": "openai", "base_url": server.url.removesuffix("v1")}
    with pytest.raises(InputError, match="The judge uses the policy's server"):
        rig.engines({"policy": policy, "judge": judge}, whole_weights=True).ready("policy")


def test_a_request_made_during_training_gets_the_next_policy(rig, tiny_model, tmp_path):
    roles = {"policy": vllm(), "judge": vllm(), "rewriter": vllm()}
    engines = rig.engines(roles, trainer_devices=["auto"], whole_weights=True)
    engine, _ = engines.ready("policy"), engines.ready("judge")
    policy, judge = rig.started
    trained = random_policy(tiny_model(), tmp_path, 1, whole=True)
    with ThreadPoolExecutor() as threads:
        with engines.asleep():
            waiting = threads.submit(rig.run, engine.sample(request(1)))
            readying = threads.submit(engines.ready, "judge")
            time.sleep(0.1)
            assert policy.asleep and judge.asleep
        engines.ready("policy", trained)
        assert {sample.version_start for sample in waiting.result()} == {1}
        readying.result()
    assert [route for route, _ in policy.steered] == [
        *("sleep", "wake_up", "update_weight_version", "collective_rpc", "reset_prefix_cache")
    ]
    assert [route for route, _ in judge.steered] == ["sleep", "wake_up"]
    assert policy.sampled_with[1] == (str(trained.folder), None)


def test_a_users_server_is_never_put_to_sleep(rig, new_server, tiny_model):
    server = new_server(tiny_model(), make_tokenizer())
    policy = {"engine": "vllm", "base_url": server.url}
    engines = rig.engines({"policy": policy}, trainer_devices=["auto"], take_turns=True)
    engine = engines.ready("policy")
    with engines.asleep():
        rig.run(engine.sleep())
        assert rig.run(engine.sample(request()))
    assert not server.steered


def test_turns_can_be_forced_on_a_cpu(rig):
    policy = {"engine": "embedded", "device": "cpu"}
    engines = rig.engines({"policy": policy}, trainer_devices=["cpu"], take_turns=True)
    engine = engines.ready("policy")
    before = rig.run(engine.sample(request()))
    with engines.asleep():
        assert engine._loaded is None
    assert rig.run(engines.ready("policy").sample(request())) == before
