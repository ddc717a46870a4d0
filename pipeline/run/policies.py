"""The policies of an open run: its base model, the newest one, a teacher and an opponent."""

from functools import cached_property
from pathlib import Path

from rollmill.pipeline.models.chat_format import ChatFormat
from rollmill.pipeline.models.identity import PinnedModel, resolve_model
from rollmill.pipeline.models.policy import Policy, adapter_config, is_whole
from rollmill.pipeline.recipe.files import Tree, lookup
from rollmill.pipeline.recipe.schema import Recipe
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.policies import loadable_policy, saved_policies


class Policies:
    def __init__(
        self, recipe: Recipe, folder: RunFolder, stored: Tree | None, *, trains: bool
    ) -> None:
        """`trains` means that the engine will be given the policies that this command makes."""
        self._recipe, self._folder, self._trains = recipe, folder, trains
        self.settings = recipe.policy
        """Pinned to the revision that the run began with."""
        if stored is not None and stored["tokenizer_hash"] is not None:
            self.settings = self.settings.model_copy(update={"revision": stored["model_revision"]})
        self.teacher_settings = recipe.teacher
        """Pinned likewise."""
        if recipe.teacher and (revision := lookup(stored, "teacher_revision")):
            self.teacher_settings = recipe.teacher.model_copy(update={"revision": revision})

    @cached_property
    def base_model(self) -> PinnedModel:
        return resolve_model(self.settings.model, self.settings.revision)

    @cached_property
    def chat_format(self) -> ChatFormat:
        return ChatFormat(self.base_model, self.settings)

    @cached_property
    def first(self) -> Policy:
        description = self._folder.description()
        adapter = self._folder.policy(0) if description["adapter_hash"] else None
        return Policy.of(0, description["model_revision"], adapter)

    def newest(self) -> Policy:
        if saved := saved_policies(self._folder):
            version = saved[-1]["version"]
            return Policy(version, saved[-1]["policy_id"], self._folder.policy(version))
        return self.first

    def opponent(self, score_kind: str) -> Policy | None:
        """What an evaluation compares with. A relative score always needs one."""
        if self._recipe.evaluation.against is not None:
            return self._named_opponent
        if score_kind != "relative":
            return None
        return self.first if self._trains else self._named_opponent

    @cached_property
    def teacher(self) -> Policy:
        """A whole policy is the teacher's model, so only an adapter has a folder here."""
        settings = self.teacher_settings
        assert settings is not None
        folder = Path(settings.policy) if settings.policy else None
        revision = resolve_model(settings.model, settings.revision).revision
        return Policy.of(0, revision, None if is_whole(folder) else folder)

    def teacher_rank(self) -> int | None:
        adapter = self.teacher.adapter if self.teacher_settings else None
        return adapter_config(adapter)["r"] if adapter else None

    def highest_rank(self) -> int | None:
        """Of any adapter that the engine may be given."""
        adapters = filter(None, [self.newest().adapter, self._named_opponent.adapter])
        ranks: list[int] = [adapter_config(adapter)["r"] for adapter in adapters]
        if self._trains and self._recipe.train.weights == "lora":
            ranks.append(self._recipe.train.lora_rank)
        return max(ranks, default=None)

    def has_whole_weights(self) -> bool:
        """Whether the opponent, or a policy yet to be trained, is more than an adapter."""
        trains_all = self._trains and self._recipe.train.weights == "all"
        return is_whole(self._opponent_folder) or trains_all

    @cached_property
    def _named_opponent(self) -> Policy:
        return Policy.of(0, self._folder.description()["model_revision"], self._opponent_folder)

    @cached_property
    def _opponent_folder(self) -> Path | None:
        against = self._recipe.evaluation.against
        if against is None or against in ("base", self.settings.model):
            return None
        return loadable_policy(self.settings, against)
