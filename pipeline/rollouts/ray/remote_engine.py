"""The driver's stand-in for one role's engine on all the workers."""

import dataclasses
from typing import TYPE_CHECKING

from rollmill.pipeline.engines.base import Engine, Launch, Sample, SampleRequest
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.models.chat_format import ChatFormat
from rollmill.pipeline.models.identity import resolve_model
from rollmill.pipeline.models.policy import Policy
from rollmill.pipeline.recipe.engine import EngineSettings
from rollmill.pipeline.rollouts.ray.demand import is_shared
from rollmill.pipeline.rollouts.ray.work import AskHelper

if TYPE_CHECKING:
    from rollmill.pipeline.rollouts.ray.cluster import Cluster


class RemoteEngine(Engine):
    """It knows the model's identity, and needs neither its weights nor vLLM."""

    def __init__(self, cluster: "Cluster", settings: EngineSettings) -> None:
        self._cluster = cluster
        if settings.engine == "openai":
            self.revision = settings.model
        else:
            base = resolve_model(settings.model, settings.revision)
            form = ChatFormat(base, settings)
            self.revision = base.revision
            self.tokenizer_hash, self.template_hash = form.tokenizer_hash, form.template_hash
            settings = settings.model_copy(update={"revision": base.hub_revision})
        super().__init__(settings)

    def launch(self, plan: Launch) -> None:
        if plan.whole_weights and is_shared(self.settings):
            raise InputError(
                "Workers that share a server cannot replace all its weights. Leave out "
                "--base-url, so that each starts its own vLLM, or use a LoRA adapter."
            )
        self._plan = plan

    async def use_policy(self, policy: Policy) -> None:
        self.logprobs_mode = await self._cluster.use(self._plan, policy)
        self.policy = policy

    async def sample(self, request: SampleRequest) -> list[Sample]:
        work = AskHelper(self._plan.role, dataclasses.replace(request, before_sending=lambda: None))
        samples: list[Sample] = await self._cluster.do(lambda: work, lambda: None)
        return samples

    async def close(self) -> None:
        """The cluster closes its workers."""
