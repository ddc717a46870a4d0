"""The `Recipe` model, and its sections other than those of engines and training."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SerializeAsAny,
    field_validator,
    model_validator,
)

from rollmill.pipeline.inputs.source import Source
from rollmill.pipeline.paths import mirror_url
from rollmill.pipeline.recipe.engine import AuxiliarySettings, PolicySettings, SamplingSettings
from rollmill.pipeline.recipe.section import EnvSettings, RecipeSection, Share
from rollmill.pipeline.recipe.training import TrainSettings, WarmStartSettings

OFF = "off"
_GROUPS_PER_KEPT = 100


class FilterSettings(RecipeSection):
    min_pass_rate: Share = 0.0
    """A group below this is dropped as `too_hard`."""
    max_pass_rate: Share = 1.0
    """A group above this is dropped as `too_easy`."""

    @model_validator(mode="after")
    def _is_a_band(self) -> Self:
        if self.min_pass_rate > self.max_pass_rate:
            raise ValueError("min_pass_rate is above max_pass_rate, so no group could be kept")
        return self


class ScreenSettings(RecipeSection):
    enabled: bool = False
    """Sample a few answers first, and stop groups that are unlikely to be kept (`--screen`)."""
    first: int | None = Field(default=None, ge=2)
    """How many. Default: a quarter of the group, and at least 2."""
    finish_share: Share = Field(default=0.03, gt=0)
    """The random share of the groups that is finished whatever their first answers are."""


class CurriculumSettings(RecipeSection):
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


class EvaluationSettings(RecipeSection):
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


class CurateSettings(RecipeSection):
    where: list[str] = []
    """SQL conditions over `rollouts`. A row stays if all of them are true."""
    min_pass_rate: Share | None = None
    """Removes tasks whose pass rate, over all of one policy's samples, is below this."""
    max_pass_rate: Share | None = None
    """Removes those whose pass rate is above this."""
    overlap: list[Source] = []
    """Evaluation sets. Removes rows that share a run of words with one of their prompts."""
    overlap_words: int = Field(default=13, ge=4, le=100)
    """The length of that run."""
    cut_off: bool = False
    """Removes replies that reached the token limit."""
    max_reply_tokens: PositiveInt | None = None
    """Removes replies with more tokens."""
    max_reply_chars: PositiveInt | None = None
    """Removes replies with more characters."""
    looping: bool = False
    """Removes replies that mostly repeat themselves."""
    looping_share: float = Field(default=0.5, gt=0, lt=1)
    """How much of a reply may be repetition."""
    copied_groups: bool = False
    """Removes groups that have the prompt and all the replies of another."""
    exact_duplicates: bool = False
    """Removes rows that have the prompt and the reply of an earlier row, in any group."""
    near_duplicates: bool = False
    """Removes rows whose reply is nearly that of an earlier row."""
    similarity: float = Field(default=0.8, ge=0.3, le=1)
    """The Jaccard similarity from which two replies are near duplicates."""
    max_groups_per_task: PositiveInt | None = None
    """Leaves at most this many groups with one prompt."""
    max_per_task: PositiveInt | None = None
    """Leaves at most this many rollouts with one prompt."""
    balance: list[Literal["level", "env"]] = []
    """Leaves equally many groups of each level, each environment, or each pair of the two."""
    balance_ratio: float = Field(default=1.0, ge=1)
    """How many times the smallest one's groups each may have."""
    seed: int = 0
    """Decides between equals in the limits and the balance."""

    @field_validator("where", "overlap", "balance", mode="before")
    @classmethod
    def _one_or_several(cls, value: Any) -> Any:
        return [value] if isinstance(value, str | dict) else [] if value is None else value

    @model_validator(mode="after")
    def _is_a_band(self) -> Self:
        if self.max_pass_rate is not None and (self.min_pass_rate or 0) > self.max_pass_rate:
            raise ValueError("min_pass_rate is above max_pass_rate, so no task could stay")
        return self


class BudgetSettings(RecipeSection):
    """Of the whole run, over all its starts, judges and rewriters included."""

    tokens: PositiveInt | None = None
    """Prompts, once a request, and replies."""
    dollars: PositiveFloat | None = None
    """By each model's `price`, and `dollars_per_hour`."""
    hours: PositiveFloat | None = None
    """While rollmill runs."""
    dollars_per_hour: NonNegativeFloat = 0.0
    """What the machines cost."""


class RaySettings(RecipeSection):
    address: str = "auto"
    """The head's `HOST:PORT`, `auto` for this machine's cluster, or `off` (`--ray`)."""
    workers: PositiveInt | None = None
    """Default: as many as fit the nodes, also those that join later."""
    gpus: NonNegativeInt | None = None
    """For each worker. Default: those of one copy of each model that it runs."""
    cpus: PositiveFloat | None = None
    """For each worker. Default: 1 with GPUs, and else those of the smallest node."""
    files: list[str] = []
    """Files or folders that your environment reads, relative to its file."""
    wait_s: PositiveFloat = 600
    """The run stops after so long without a worker."""

    @field_validator("address", mode="before")
    @classmethod
    def _is_address(cls, value: Any) -> Any:
        if value is False:  # YAML's reading of `off`
            return OFF
        found = re.fullmatch(r"auto|off|(?:[\w.-]+|\[[0-9a-fA-F:]+\]):(\d{1,5})", str(value))
        if not found or int(found[1] or 1) not in range(1, 1 << 16):
            raise ValueError(
                "give the head's HOST:PORT, auto or off, and start rollmill on a node of the "
                "cluster (ray:// and the dashboard's address do not work)"
            )
        return value


class WandbSettings(RecipeSection):
    project: str = "rollmill"
    """The Weights & Biases project that metrics are sent to."""
    entity: str | None = None
    """Its team. Default: that of the key."""
    name: str | None = None
    """The run's name there. Default: the folder's."""


class Recipe(RecipeSection):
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
