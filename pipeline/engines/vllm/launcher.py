"""Starts vLLM servers that only the run's own user can reach."""

import logging
import os
import shutil
import sys
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path

from rollmill.pipeline.engines.base import Engine, LaunchPlan
from rollmill.pipeline.engines.devices import gpu_ids_of_server, gpu_sets
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.models.identity import PinnedModel
from rollmill.pipeline.paths import expanded
from rollmill.pipeline.processes.child import HOST, PrivateServer
from rollmill.pipeline.recipe.engine import EngineSettings
from rollmill.pipeline.recipe.server_args import MEMORY_SHARE, TENSOR_PARALLEL, ServerArgs

log = logging.getLogger(__name__)

_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
_LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"
_SERVER_ENV = {
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": HOST,
    # torch.distributed would listen at the machine's outside address.
    "GLOO_SOCKET_IFNAME": _LOOPBACK_INTERFACE,
    "NCCL_SOCKET_IFNAME": _LOOPBACK_INTERFACE,
}


def vllm_python(settings: EngineSettings) -> str:
    if named := settings.server.python or os.environ.get("ROLLMILL_VLLM_PYTHON"):
        if found := shutil.which(expanded(named)):
            return found
        raise InputError(f"There is no Python at {named} to run vLLM with.")
    if find_spec("vllm") is None:
        raise InputError(
            "vLLM is not installed here. Install the extra (pip install '.[vllm]'), name a Python "
            "that has it in ROLLMILL_VLLM_PYTHON, or give a running server with --base-url. "
            "Without a GPU, use --small."
        )
    return sys.executable


class ManagedServers:
    """The servers that rollmill starts for one model. Several roles may share them."""

    def __init__(self) -> None:
        self.started: list[PrivateServer] = []
        self.users: set[Engine] = set()
        """The engines that are awake."""
        self.is_asleep = False

    def start(self, settings: EngineSettings, model: PinnedModel, plan: LaunchPlan) -> None:
        if not self.started:
            for entry in gpu_sets(settings):
                self.started.append(_start_server(settings, model, entry, plan))

    def wait_until_ready(self, timeout_s: float) -> None:
        for server in self.started:
            server.wait_until_ready("/health", timeout_s)


def vllm_command(
    settings: EngineSettings, model: PinnedModel, entry: str | None, plan: LaunchPlan
) -> tuple[list[str], dict[str, str]]:
    """With its environment, and without an address. `entry` is one of `server.gpus`."""
    python = vllm_python(settings)
    given = ServerArgs(settings.server.args if plan.server_args is None else plan.server_args)
    arguments = [
        *("--model", model.name, "--dtype", settings.dtype),
        # What GRPO needs: no hidden sampling defaults, and the distribution that was sampled from.
        *("--generation-config", "vllm", "--logprobs-mode", "processed_logprobs"),
        "--enable-prompt-tokens-details",  # so that it tells which tokens it computed again
    ]
    if model.hub_revision:
        arguments += ["--revision", model.hub_revision, "--tokenizer-revision", model.hub_revision]
    if (adapter_rank := plan.adapter_rank) is not None:
        rank = min((r for r in _LORA_RANKS if r >= adapter_rank), default=adapter_rank)
        arguments += ["--enable-lora", "--max-lora-rank", str(rank)]
        if plan.overlaps:  # or the new policy's requests would queue behind the old one's
            arguments += ["--max-loras", "2"]
    gpu_ids = gpu_ids_of_server(settings, entry)
    if shares := [plan.gpu_shares[gpu_id] for gpu_id in gpu_ids if gpu_id in plan.gpu_shares]:
        arguments += [MEMORY_SHARE, f"{min(shares):.3f}"]
    if plan.sleeps:
        arguments += ["--enable-sleep-mode"]
    # A virtual environment's own tools, such as ninja, must be found without activating it.
    env = {**_SERVER_ENV, "PATH": f"{Path(python).parent}{os.pathsep}{os.environ.get('PATH', '')}"}
    if plan.sleeps or plan.whole_weights:  # it opens routes that no key guards
        env["VLLM_SERVER_DEV_MODE"] = "1"
    if entry is not None:
        env["CUDA_VISIBLE_DEVICES"] = entry
        arguments += [TENSOR_PARALLEL, str(len(gpu_ids) // given.gpu_count())]
    env |= settings.server.env
    command = [python, "-m", "vllm.entrypoints.launchers.api_server.entry"]
    return command + given.added_to(arguments), env | _no_proxy_for_loopback(os.environ | env)


def _start_server(
    settings: EngineSettings, model: PinnedModel, entry: str | None, plan: LaunchPlan
) -> PrivateServer:
    command, env = vllm_command(settings, model, entry, plan)
    path = plan.logs / f"vllm-{len(list(plan.logs.glob('vllm-*.log')))}.log"
    log.info("Starting vLLM, which takes a few minutes. Its log is %s", path)
    return PrivateServer(
        "vLLM",
        lambda socket: [*command, "--uds", str(socket)],
        log=path,
        # Its processes steer each other through sockets too, by default in the common /tmp.
        env=lambda folder: env | {"VLLM_RPC_BASE_PATH": str(folder)},
    )


def _no_proxy_for_loopback(env: Mapping[str, str]) -> dict[str, str]:
    """The proxy itself stays, for downloads."""
    listed = env.get("no_proxy") or env.get("NO_PROXY") or ""
    if listed != "*":  # it means every host only when it is alone
        listed = ",".join(filter(None, [listed, "localhost", HOST]))
    return {"no_proxy": listed, "NO_PROXY": listed}
