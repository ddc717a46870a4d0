"""A server that rollmill starts for a policy and its judge. `make test-vllm` runs this."""

import dataclasses
import ipaddress
import logging
import shutil
import socket
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from safetensors.torch import load_file, save_file

import rollmill
from rollmill.pipeline.engines import devices
from rollmill.pipeline.engines.manager import EngineManager
from rollmill.pipeline.engines.vllm import policy_check
from rollmill.pipeline.errors import RollmillError
from rollmill.pipeline.event_loop import EventLoop
from rollmill.pipeline.models.identity import resolve_model
from rollmill.pipeline.models.policy import PROBE_FILE, Policy
from rollmill.pipeline.recipe.engine import EngineSettings
from support.random_policies import request
from support.runs import SMALL_MODEL
from support.tiny_models import largest_logprob_gap, load_plain

pytestmark = pytest.mark.vllm

HAS_GPU = shutil.which("nvidia-smi") is not None


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """One update of the real trainer each, by learning rate."""
    folder, policies = tmp_path_factory.mktemp("trained"), {}
    own = {"sampling.group_size": 8, "warm_start.demonstrations": 0}
    rollmill.generate("letter-counting", small=True, groups=3, out=folder / "data", set=own)
    for rate, dtype in [(1e-7, "float32"), (1e-5, "bfloat16"), (5e-3, "float32")]:
        own = {"train.learning_rate": rate, "train.dtype": dtype}
        rollmill.train(folder / "data", algo="sft", out=folder / str(rate), set=own)
        revision = resolve_model(SMALL_MODEL, None).revision
        policies[rate] = Policy.of(1, revision, folder / str(rate) / "policies/0001")
    return policies


@pytest.fixture(scope="module")
def rig(trained, tmp_path_factory):
    """In bfloat16, as on a GPU, and with a proxy that nothing answers at."""
    args = ["--enforce-eager", "--max_model_len=512", *["--no-enable-sleep-mode"] * (not HAS_GPU)]
    server = {"args": args, "env": {"VLLM_CPU_KVCACHE_SPACE": "1"}}
    settings = EngineSettings(engine="vllm", model=SMALL_MODEL, dtype="bfloat16", server=server)
    with ExitStack() as cleanup:
        patch, closed = map(cleanup.enter_context, (pytest.MonkeyPatch.context(), socket.socket()))
        closed.bind(("127.0.0.1", 0))
        patch.setenv("http_proxy", f"http://127.0.0.1:{closed.getsockname()[1]}")
        patch.delenv("no_proxy", raising=False)
        patch.delenv("NO_PROXY", raising=False)
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setattr(devices, "has_cuda", lambda: True)  # or a CPU's adapters get a server alone
        loop, logs = EventLoop(), tmp_path_factory.mktemp("logs")
        cleanup.callback(loop.close)
        roles = {"policy": settings, "judge": settings}
        engines = EngineManager(roles, loop, cleanup, logs=logs, trainer_devices=["auto"])
        engines.expect(Policy(0, "base"), rank=16)
        [started] = engines.ready("judge")._managed.started
        folder = Path(started.url.removeprefix("unix:")).parent
        yield SimpleNamespace(engines=engines, run=loop.run, logs=logs, folder=folder)
    assert not folder.exists()


def test_it_takes_requests_only_in_its_private_folder(rig):
    listening = [
        own
        for process in psutil.Process().children(recursive=True)
        for own in process.net_connections("all")
        if own.status == psutil.CONN_LISTEN or (own.family == socket.AF_UNIX and own.laddr)
    ]
    paths = {Path(own.laddr) for own in listening if own.family == socket.AF_UNIX}
    ports = {own.laddr for own in listening if own.family != socket.AF_UNIX}
    print(f"\nSockets: {paths}. Ports: {ports}")
    assert {path.parent for path in paths} == {rig.folder}
    assert rig.folder.stat().st_mode & 0o777 == 0o700
    assert all(ipaddress.ip_address(own.ip).is_loopback for own in ports)  # torch.distributed's


def test_true_adapters_pass_and_the_judge_keeps_the_base(rig, trained, caplog):
    caplog.set_level(logging.DEBUG, policy_check.log.name)
    policy_check.log.addHandler(caplog.handler)
    for policy in trained.values():
        with rig.engines.asleep():
            pass
        rig.engines.ready("policy", policy)
    print("", *dict.fromkeys(caplog.messages), sep="\n")

    base, adapted = load_plain(SMALL_MODEL), load_plain(SMALL_MODEL, policy.folder)
    for role, own, other in [("policy", adapted, base), ("judge", base, adapted)]:
        samples = rig.run(
            rig.engines.ready(role, policy if own is adapted else None).sample(request(1, 32))
        )
        rows = [dataclasses.asdict(sample) | {"temperature": 1.0} for sample in samples]
        near, far = largest_logprob_gap(own, rows), largest_logprob_gap(other, rows)
        print(f"The {role}'s largest gap to its own weights and to the other's: {near}, {far}")
        assert near < far / 2
    assert len(list(rig.logs.iterdir())) == 1


@pytest.mark.parametrize(
    ("rate", "renamed", "has_probe", "fault"),
    [
        (1e-5, ".layers.", False, "exactly those of the base model"),
        (1e-7, ".layers.", False, "exactly those of the base model"),
        (5e-3, ".layers.", True, "exactly those of the base model"),
        (5e-3, ".mlp.", True, "from the trainer's"),
    ],
)
def test_an_adapter_with_names_that_vllm_does_not_match_is_caught(
    rig, trained, tmp_path, rate, renamed, has_probe, fault
):
    folder = shutil.copytree(trained[rate].folder, tmp_path / "policy")
    weights = load_file(file := folder / "adapter_model.safetensors")
    save_file({k.replace(renamed, f".inner{renamed}"): v for k, v in weights.items()}, file)
    if not has_probe:
        (folder / PROBE_FILE).unlink()
    with pytest.raises(RollmillError, match=fault) as caught:
        rig.engines.ready("policy", dataclasses.replace(trained[rate], folder=folder))
    print(f"\n{caught.value}")
