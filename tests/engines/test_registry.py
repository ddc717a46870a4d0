from rollmill.pipeline.engines import registry
from rollmill.pipeline.engines.base import Engine, Sample
from rollmill.pipeline.recipe.engine_traits import ENGINE_TRAITS
from support.runs import read


class EchoEngine(Engine):
    revision = "echo"

    async def use_policy(self, policy):
        self.policy = policy

    async def sample(self, request):
        sample = Sample(completion=request.messages[-1]["content"], finish_reason="stop")
        sample.stamp(self.policy)
        return [sample]

    async def close(self):
        pass


def test_the_recipe_and_the_registry_name_the_same_engines():
    assert registry._CLASSES.keys() == ENGINE_TRAITS.keys()


def test_an_engine_needs_only_the_abstract_methods(cli, monkeypatch):
    monkeypatch.setitem(registry._CLASSES, "openai", f"{__name__}:EchoEngine")
    engine = ["--engine=openai", "--model=any", "--groups=2", "--group-size=3"]
    cli("generate", "letter-counting", *engine, "--out=run")
    rows = read("run")
    assert [row["status"] for row in rows] == ["ok"] * 6
    assert all(row["completion"] == row["prompt"][-1]["content"] for row in rows)
