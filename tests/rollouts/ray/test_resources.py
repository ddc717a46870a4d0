"""What needs no running cluster."""

import json
from pathlib import Path

import pytest

from rollmill.pipeline.recipe.engine import EngineSettings
from rollmill.pipeline.recipe.schema import RaySettings
from rollmill.pipeline.rollouts.ray.resources import WorkerResources, assign_gpus

NODES = [{"CPU": 32, "GPU": 8}, {"CPU": 16, "GPU": 3}, {"CPU": 16}]


def vllm(*gpus, args=()):
    return EngineSettings(engine="vllm", model="m", server={"gpus": gpus, "args": args})


@pytest.mark.parametrize(
    ("roles", "gpus", "workers"),
    [
        ({"policy": vllm()}, 1, 11),
        ({"policy": vllm("0", "1", "2")}, 1, 11),
        ({"policy": vllm("0,1")}, 2, 5),
        ({"policy": vllm(args=["-tp", "2"])}, 2, 5),
        ({"policy": vllm("0,1"), "judge": vllm("2")}, 3, 3),
        ({"policy": vllm(), "judge": vllm()}, 1, 11),
        ({"policy": EngineSettings(model="m")}, 1, 11),
        ({"policy": EngineSettings(model="m", device="cpu")}, 0, 4),
        ({"policy": EngineSettings(engine="vllm", model="m", base_url="http://a")}, 0, 4),
    ],
)
def test_a_worker_asks_for_one_copy_of_each_model(roles, gpus, workers):
    resources = WorkerResources.of(RaySettings(), roles, NODES)
    assert (resources.gpus, resources.workers_fitting(NODES)) == (gpus, workers)


def test_each_role_keeps_its_own_gpus_among_those_that_ray_gives():
    placed = assign_gpus({"policy": vllm("0,1", "3,4"), "judge": vllm("2")}, ["5", "6", "7"])
    assert [own.server.gpus for own in placed.values()] == [["5,6"], ["7"]]


@pytest.mark.parametrize("address", ["ray://head:10001", "http://head:8265", "local", "a:99999"])
def test_what_is_no_heads_address_is_refused(cli, on_server, address):
    assert "HOST:PORT" in cli("generate", *on_server, "--ray", address, code=2).message


def test_a_derived_run_does_not_inherit_the_cluster(cli, on_server):
    cli("generate", *on_server, "--groups", 2, "--ray", "off", "--out", "run")
    cli("rescore", "run", "--out", "again")
    stored = [json.loads(Path(run, "run.json").read_text())["recipe"] for run in ("run", "again")]
    assert stored[0]["ray"]["address"] == "off" and stored[1]["ray"] is None
