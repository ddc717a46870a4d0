"""A whole run of the real trainer, on a scripted server whose policies score what a test says."""

import pytest

from rollmill.pipeline.run import evaluate
from rollmill.pipeline.run.opening import open_run
from rollmill.pipeline.run.rounds import run_rounds
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.run_settings import Invocation
from support.rounds import RECIPE
from support.scripted_server import ScriptedServer
from support.tiny_models import make_tokenizer


class ScriptedRun:
    def __init__(self, model, right, fields, chance=lambda version: 0.5):
        """By version: how many of every 10 held-out tasks are `right`, and a sample's `chance`."""
        self.server, self._version = ScriptedServer(model, make_tokenizer()), 0
        self.server.reply, self._right, self._chance = self._reply, right, chance
        own = {"engine": "vllm", "base_url": self.server.url, "model": str(model)}
        self._fields = {f"policy.{name}": value for name, value in own.items()} | fields

    def run(self, folder, work=run_rounds, **fields):
        def sample(sampler, policy, real=evaluate.EvaluationSampler.sample):
            self._version = policy.version
            return real(sampler, policy)

        (recipe := folder.with_name("recipe.yaml")).write_text(RECIPE)
        invocation = Invocation("run", str(recipe), fields=self._fields | fields)
        with pytest.MonkeyPatch.context() as patch, open_run(invocation, RunFolder(folder)) as run:
            patch.setattr(evaluate.EvaluationSampler, "sample", sample)
            return work(run)

    def _reply(self, prompt, rng):
        name = prompt.partition("user\n")[2].partition(" ")[0]
        if not name[1:].isdecimal():
            return "0"
        index = int(name[1:])
        if name.startswith("e"):
            return str((index + (index % 10 >= self._right[self._version])) % 2)
        return str((index + (rng.random() >= self._chance(self._version))) % 2)
