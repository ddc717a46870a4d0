"""The plan for a trainer on the nodes of a Ray cluster, whose GPUs are reserved at the start."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path

from rollmill.pipeline.errors import InputError
from rollmill.pipeline.models.identity import PinnedModel
from rollmill.pipeline.models.requirements import require_torch
from rollmill.pipeline.recipe.schema import OFF, Recipe
from rollmill.pipeline.run.gpu_demands import ExpectedWork, trainer_demand
from rollmill.pipeline.run.gpu_plan import GpuPlan, with_parallelism
from rollmill.pipeline.training.launch import TrainerWorkers


def trains_on_nodes(recipe: Recipe, command: str) -> bool:
    if recipe.ray is None and (recipe.train.nodes or 1) > 1:
        raise InputError(
            "train.nodes needs a Ray cluster: give --ray with its address, or --ray off to train "
            "on this machine."
        )
    is_on_ray = recipe.ray is not None and recipe.ray.address != OFF
    return is_on_ray and (command == "train" or recipe.train.nodes is not None)


def plan_nodes(
    recipe: Recipe,
    model: PinnedModel,
    work: Callable[[], ExpectedWork],
    logs: Path,
    cleanup: ExitStack,
    *,
    samples: bool,
) -> tuple[GpuPlan, TrainerWorkers]:
    """Before any sampling, whose workers would take every GPU."""
    assert recipe.ray is not None
    require_torch("Training")
    if find_spec("ray") is None:
        raise InputError("--ray needs Ray on every node: pip install '.[ray,train]'")
    import ray

    from rollmill.pipeline.rollouts.ray.connection import connect
    from rollmill.pipeline.training.ray_nodes import RayTrainerWorkers, gpus_by_node

    if not ray.is_initialized():  # a program that is connected already stays so
        cleanup.callback(ray.shutdown)
        with ThreadPoolExecutor() as thread:  # in the main thread, Ray would take over SIGTERM
            thread.submit(connect, recipe.ray.address).result()
    workers = RayTrainerWorkers(logs)
    cleanup.callback(workers.close)
    train = workers.reserve(recipe.train, model, recipe.ray.wait_s)
    on_gpus = train.devices[0] != "cpu"
    needs_gpus = samples and recipe.policy.starts_vllm and not recipe.ray.workers
    if on_gpus and needs_gpus and sum(gpus_by_node()) <= train.process_count:
        raise InputError(
            "The trainer would take every GPU of the cluster, and leave none for sampling. Lower "
            "train.nodes, or list the GPUs for each node in train.devices."
        )
    shards, what = 1, "GPU" if on_gpus else "CPU"
    if gpu := workers.remote_gpu:
        shards = trainer_demand(recipe, model, work(), gpu.memory, train.process_count).least
        what = gpu.name
    train = with_parallelism(train, shards)
    text = (
        f"Plan for the cluster:\n  trainer: {train.parallel.upper()}, on {len(train.devices)} x "
        f"{what} of each of {', '.join(workers.addresses)}"
    )
    return GpuPlan(train, text=text), workers
