"""Starts vLLM servers on loopback."""

import logging
import os
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

from rollmill.pipeline.errors import InputError
from rollmill.pipeline.models.identity import BaseModel
from rollmill.pipeline.paths import expanded
from rollmill.pipeline.processes.local_server import HOST, LocalServer
from rollmill.pipeline.recipe.engine import EngineSettings
from rollmill.pipeline.sampling.cards import cards_of_server
from rollmill.pipeline.sampling.engine import Launch

log = logging.getLogger(__name__)

_RANKS_THAT_VLLM_TAKES = (8, 16, 32, 64, 128, 256, 320, 512)
_ENVIRONMENT = {
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": HOST,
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


def start_server(
    settings: EngineSettings, model: BaseModel, gpus: str | None, plan: Launch
) -> LocalServer:
    python = vllm_python(settings)
    arguments = [
        *("--model", model.name, "--dtype", settings.dtype),
        # What GRPO needs: no hidden sampling defaults, and the distribution that was sampled from.
        *("--generation-config", "vllm", "--logprobs-mode", "processed_logprobs"),
    ]
    if model.hub_revision:
        arguments += ["--revision", model.hub_revision, "--tokenizer-revision", model.hub_revision]
    if (adapter_rank := plan.adapter_rank) is not None:
        rank = min((r for r in _RANKS_THAT_VLLM_TAKES if r >= adapter_rank), default=adapter_rank)
        arguments += ["--enable-lora", "--max-lora-rank", str(rank)]
        if plan.overlaps:  # or the new policy's requests would queue behind the old one's
            arguments += ["--max-loras", "2"]
    cards = cards_of_server(settings, gpus)
    if shares := [plan.gpu_shares[card] for card in cards if card in plan.gpu_shares]:
        arguments += ["--gpu-memory-utilization", f"{min(shares):.2f}"]
    if plan.sleeps:
        arguments += ["--enable-sleep-mode"]
    # A virtual environment's own tools, such as ninja, must be found without activating it.
    env = {**_ENVIRONMENT, "PATH": f"{Path(python).parent}{os.pathsep}{os.environ.get('PATH', '')}"}
    if plan.sleeps or plan.whole_weights:  # it opens routes that no key guards
        env["VLLM_SERVER_DEV_MODE"] = "1"
    if gpus is not None:
        env["CUDA_VISIBLE_DEVICES"] = gpus
        arguments += ["--tensor-parallel-size", str(len(gpus.split(",")))]
    command = [python, "-m", "vllm.entrypoints.launchers.api_server.entry"]
    command += [*arguments, *settings.server.args]
    path = plan.logs / f"vllm-{len(list(plan.logs.glob('vllm-*.log')))}.log"
    log.info("Starting vLLM, which takes a few minutes. Its log is %s", path)
    return LocalServer(
        "vLLM",
        lambda port: [*command, "--host", HOST, "--port", str(port)],
        log=path,
        env=env | settings.server.env,
    )
