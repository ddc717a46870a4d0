"""What can be known of a training before anything is sampled for it, or any weights are loaded."""

import logging
from urllib.parse import urlsplit

from rollmill.pipeline.engines.devices import gpu_id_of_device
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.models import gpus
from rollmill.pipeline.models.requirements import require_torch
from rollmill.pipeline.proxies import is_loopback
from rollmill.pipeline.recipe.server_args import ServerArgs
from rollmill.pipeline.run.context import RunContext
from rollmill.pipeline.run.gpu_demands import longest_rollout

log = logging.getLogger(__name__)


def check_devices(context: RunContext) -> list[str]:
    """Logs and returns the trainer's on this machine."""
    require_torch("Training")
    settings = context.recipe.train
    if settings.nodes:
        return []
    if set(settings.all_devices) == {"cpu"}:  # torch takes seconds to import
        log.info("The trainer uses %s", ", ".join(settings.all_devices))
        return settings.all_devices
    from rollmill.pipeline.models.devices import choose_device, describe_device, find_device

    devices = [find_device(name, "train.devices") for name in settings.devices]
    devices = devices or [str(choose_device(settings.device, "train.device"))]
    log.info("The trainer uses %s", ", ".join(map(describe_device, devices)))
    return devices


def check_rounds(context: RunContext) -> None:
    """The trainer must take the longest rollouts that are allowed, and the engine its adapter."""
    recipe, settings, start = context.recipe, context.recipe.train, context.policies.newest()
    known = {name: gpu for name in check_devices(context) if (gpu := gpus.gpu_of_device(name))}
    if remote := context.trainer_workers.remote_gpu:
        known = {"cuda": remote}
    if not (known or settings.lora_layers or recipe.policy.traits.is_vllm):
        return
    from rollmill.pipeline.models.loading import context_length
    from rollmill.pipeline.models.lora_layers import unfit_for_vllm
    from rollmill.pipeline.training.memory import Workload, refuse_too_large
    from rollmill.pipeline.training.networks import meta_policy

    network, dtype = meta_policy(context.policies.base_model, start, settings)
    # An adapter that exists is checked by vLLM itself, which loads it before the first request.
    if recipe.policy.traits.is_vllm and not start.adapter and (unfit := unfit_for_vllm(network)):
        name, why = next(iter(unfit.items()))
        raise InputError(
            f"train.lora_layers adapts {name}, but {why}. Leave that out, or unset "
            "train.lora_layers for layers that vLLM takes."
        )

    limits = [longest_rollout(recipe, context.env), context_length(network)]
    if recipe.policy.starts_vllm:
        limits.append(ServerArgs(recipe.policy.server.args).context())
    groups = recipe.keep or recipe.groups or 1
    rows = min(settings.rollouts_per_update, groups * recipe.sampling.group_size)
    work = Workload(min(filter(None, limits)), rows // settings.process_count, recipe.rounds > 1)
    for device, gpu in known.items():
        share, advice = (1, "") if remote else _trainer_share(context, device, gpu)
        refuse_too_large(
            network,
            settings,
            work,
            dtype,
            gpu,
            share=share,
            share_advice=advice,
            length_setting=(
                "sampling.max_tokens" if context.env.is_single_turn else "env.max_episode_tokens"
            ),
        )


def _trainer_share(context: RunContext, device: str, gpu: gpus.Gpu) -> tuple[float, str]:
    """Its share of the GPU, and how to make that larger."""
    engines = context.engines
    urls = [url for engine in engines.by_role.values() for url in engine.settings.base_url]
    if not engines.takes_turns and (taken := engines.gpu_shares().get(gpu_id_of_device(device))):
        return 1 - taken, "set take_turns to true"
    if any(is_loopback(urlsplit(url).hostname or "") for url in urls):  # it never sleeps
        return 1 - gpu.used / gpu.memory, "leave out base_url, so that rollmill starts vLLM itself"
    return 1, ""
