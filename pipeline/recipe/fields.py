"""A whole recipe. docs/recipes.md lists these fields for users."""

from typing import Annotated, Self

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeInt,
    PositiveInt,
    SerializeAsAny,
    model_validator,
)

from rollmill.pipeline.inputs.source import Source
from rollmill.pipeline.recipe.budget import BudgetSettings
from rollmill.pipeline.recipe.cluster import RaySettings
from rollmill.pipeline.recipe.curation import CurateSettings
from rollmill.pipeline.recipe.engine import AuxiliarySettings, PolicySettings, SamplingSettings
from rollmill.pipeline.recipe.section import EnvSettings, Section, Share
from rollmill.pipeline.recipe.training import TrainSettings, WarmStartSettings
from rollmill.pipeline.store.remote import mirror_url

_GROUPS_PER_KEPT = 100


class FilterSettings(Section):
    min_pass_rate: Share = 0.0
    """A group below this is dropped as `too_hard`."""
    max_pass_rate: Share = 1.0
    """A group above this is dropped as `too_easy`."""

    @model_validator(mode="after")
    def _is_a_band(self) -> Self:
        if self.min_pass_rate > self.max_pass_rate:
            raise ValueError("min_pass_rate is above max_pass_rate, so no group could be kept")
        return self


class ScreenSettings(Section):
    enabled: bool = False
    """Sample a few answers first, and stop groups that are unlikely to be kept (`--screen`)."""
    first: int | None = Field(default=None, ge=2)
    """How many. Default: a quarter of the group, and at least 2."""
    finish_share: Share = Field(default=0.03, gt=0)
    """The random share of the groups that is finished whatever their first answers are."""


class CurriculumSettings(Section):
    level: PositiveInt | None = None
    """Pins the level (`--level`)."""
    start: PositiveInt = 1
    """The ladder's first level, moved inside `lowest` and `highest` if need be."""
    lowest: PositiveInt = 1
    """The ladder goes no lower."""
    highest: PositiveInt | None = None
    """The ladder goes no higher. Default: the environment's last level."""
    window: PositiveInt = 150
    """How many of the current level's latest groups are averaged."""
    min_groups: PositiveInt | None = None
    """Groups needed before a move. Default: half the window, and at least 10."""
    up_above: Share = 0.8
    """The ladder goes up when the average pass rate is above this."""
    up_at_threshold: bool = False
    """It also goes up when the average is exactly `up_above`."""
    down_below: Share = 0.2
    """The ladder goes down when it is below this. 0: never."""

    retire_solved: bool = False
    """Later passes over a file skip the tasks that every answer has solved."""

    @model_validator(mode="after")
    def _can_move(self) -> Self:
        if self.highest is not None and self.lowest > self.highest:
            raise ValueError("lowest is above highest")
        if self.down_below > self.up_above:
            raise ValueError("down_below is above up_above")
        if self.groups_to_move > self.window:
            raise ValueError(
                f"a window of {self.window} never holds the {self.groups_to_move} groups that a "
                "move needs; widen it or lower min_groups"
            )
        return self

    @property
    def groups_to_move(self) -> int:
        return self.min_groups or max(10, -(-self.window // 2))


class EvaluationSettings(Section):
    tasks: PositiveInt | None = None
    """Held-out tasks, spread over the levels. Default: 500, or all of `file`."""
    levels: list[PositiveInt] | None = Field(default=None, min_length=1)
    """Default: the pinned level, else all that the ladder can reach."""
    file: Source | None = None
    """A file or Hub dataset of tasks, in place of generated ones."""
    temperature: float | None = Field(default=0.6, ge=0)
    """0 is greedy."""
    samples: PositiveInt = 1
    """Answers to each task (`--samples`). With more than one, pass@k is given for k up to it."""
    against: str | None = None
    """A policy to compare with (`--against`), or `base` for the model without an adapter."""
    every: PositiveInt = 25
    """`run` evaluates at the start, after a warm start, every so many rounds, and at the end."""


class WandbSettings(Section):
    project: str = "rollmill"
    """The Weights & Biases project that metrics are sent to."""
    entity: str | None = None
    """Its team. Default: that of the key."""
    name: str | None = None
    """The run's name there. Default: the folder's."""


class Recipe(Section):
    env: SerializeAsAny[EnvSettings]
    seed: int = 0
    """Decides the tasks and the training order, and the sampling too if it is set."""
    groups: PositiveInt | None = None
    """Groups to sample; in `run`, each round. Default: a whole file, 64, or 100 times `keep`."""
    keep: PositiveInt | None = None
    """Stop sampling once this many groups are kept."""
    rounds: PositiveInt = 1
    """Rounds of sampling and training in `run`, besides a warm start."""
    max_staleness: NonNegativeInt = 0
    """In `run`, how many versions older than the trainer's a row's policy may be. 0: no overlap."""
    take_turns: bool | None = None
    """The sampler frees its memory while the trainer works. Default: where they share a GPU."""
    max_format_error_rate: Share = 0.95
    """Sampling stops early if more of the replies than this fail the environment's format."""
    policy: PolicySettings
    judge: AuxiliarySettings | None = None
    rewriter: AuxiliarySettings | None = None
    sampling: SamplingSettings = SamplingSettings()
    filter: FilterSettings = FilterSettings()
    screen: ScreenSettings = ScreenSettings()
    curriculum: CurriculumSettings = CurriculumSettings()
    warm_start: WarmStartSettings = WarmStartSettings()
    train: TrainSettings = TrainSettings()
    evaluation: EvaluationSettings = EvaluationSettings()
    curate: CurateSettings | None = None
    """The steps of `rollmill curate`. No other command reads them."""
    budget: BudgetSettings = BudgetSettings()
    ray: RaySettings | None = None
    wandb: WandbSettings | None = None
    labels: Source | None = None
    """Labelled pairs, for `calibrate` (`--labels`)."""
    mirror: Annotated[str, AfterValidator(mirror_url)] | None = None
    """A URL or folder that keeps a copy of the run, to resume and read from (`--mirror`)."""
    seal_after_s: float = Field(default=300, gt=0)
    """The longest that finished work waits in the journal, which no mirror has."""

    @property
    def group_limit(self) -> int:
        return self.groups or (self.keep * _GROUPS_PER_KEPT if self.keep else 64)
