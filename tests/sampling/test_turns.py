"""How engines and the trainer share GPUs. Scripted servers stand in for those that we start."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import pairwise
from types import SimpleNamespace

import pytest

from rollmill.pipeline.errors import InputError
from rollmill.pipeline.recipe.engine import EngineSettings
from rollmill.pipeline.sampling import cards, vllm_launch
from rollmill.pipeline.stages.engines import Engines
from rollmill.pipeline.stages.event_loop import EventLoop
from support.swaps import random_policy, request
from support.tiny_models import make_tokenizer


@pytest.fixture
def rig(new_server, tiny_model, tmp_path, monkeypatch):
    """A machine with GPUs. `started` has each server, with its arguments and environment."""
    loop, started, model = EventLoop(), [], str(tiny_model())

    def start(name, command, *, log, env):
        server = new_server(model, make_tokenizer())
        server.given, server.env = dict(pairwise(command(0))), env
        server.dev_mode = "VLLM_SERVER_DEV_MODE" in env
        server.wait_until_ready = server.raise_if_dead = lambda *_: None
        started.append(server)
        return server

    def engines(roles, **plan):
        settings = {role: EngineSettings(model=model, **own) for role, own in roles.items()}
        return Engines(settings, loop, cleanup, logs=tmp_path / "logs", **plan)

    monkeypatch.setattr(vllm_launch, "LocalServer", start)
    monkeypatch.setattr(cards, "has_cuda", lambda: True)
    monkeypatch.setenv("ROLLMILL_VLLM_PYTHON", "sh")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with ExitStack() as cleanup:
        cleanup.callback(loop.close)
        yield SimpleNamespace(engines=engines, started=started, run=loop.run)


def vllm(*gpus):
    return {"engine": "vllm", "server": {"gpus": gpus}}


@pytest.mark.parametrize(
    ("roles", "trainer", "take_turns", "turns", "shares"),
    [
        ([vllm()], [], None, False, [None]),
        ([vllm()], ["cpu"], None, False, [None]),
        ([vllm("1,2")], ["cuda:0"], None, False, [None]),
        ([vllm("0", "1")], ["auto"], False, False, ["0.45", None]),
        ([vllm(), vllm()], ["cuda"], False, False, ["0.30", "0.30"]),
        ([vllm()], ["auto"], None, True, ["0.85"]),
        ([vllm(), vllm(), vllm("1")], ["auto"], None, True, ["0.42", "0.42", None]),
        ([vllm("1,2")], ["cuda:0", "cuda:2"], None, True, ["0.85"]),
    ],
)
def test_a_shared_cards_memory_is_split(rig, roles, trainer, take_turns, turns, shares):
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


def test_turns_are_taken_only_on_a_card_that_is_really_shared(rig, server, monkeypatch):
    def takes_turns(policy):
        return rig.engines({"policy": policy}, trainer_devices=["auto"]).takes_turns

    assert takes_turns({"engine": "embedded"})
    assert not takes_turns({"engine": "embedded", "device": "cuda:1"})
    assert not takes_turns({"engine": "vllm", "base_url": server.url})
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,0")
    assert takes_turns(vllm()) and takes_turns(vllm("3")) and not takes_turns(vllm("0"))
    monkeypatch.setattr(cards, "has_cuda", lambda: False)
    assert not takes_turns(vllm()) and not takes_turns({"engine": "embedded"})


def test_only_the_policys_server_is_opened_for_whole_weights(rig):
    engines = rig.engines(
        {"policy": vllm("0"), "judge": vllm("1")}, whole_weights=True, overlaps=True
    )
    engines.ready("policy", rank=8)
    engines.ready("judge")
    assert [(s.dev_mode, s.given.get("--max-loras")) for s in rig.started] == [
        (True, "2"),
        (False, None),
    ]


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
        assert engine._decoder is None
    assert rig.run(engines.ready("policy").sample(request())) == before
