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
from rollmill.pipeline.recipe.engine import (
    AuxiliarySettings,
    JudgeSettings,
    PolicySettings,
    SamplingSettings,
    TeacherSettings,
)
from rollmill.pipeline.recipe.section import EnvSettings, RecipeSection, Share
from rollmill.pipeline.recipe.training import TrainSettings, WarmStartSettings

OFF = "off"
_GROUPS_PER_KEPT = 100


class FilterSettings(RecipeSection):
    keep: Literal["signal", "passed", "all"] = "signal"
    """`signal` keeps the groups whose scores differ, within the pass rates below. `passed` keeps
    each completion that is whole, and correct or unscored, whatever the rest of its group.
    `all` keeps every completion that did not fail, and is the default with a `teacher`."""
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
    """Sample a few completions first, and stop groups that are unlikely to be kept (`--screen`)."""
    first: int | None = Field(default=None, ge=2)
    """Completions before the first decision. The next comes at twice that, and so on. Default: a
    quarter of the group, and at least 2."""
    finish_share: Share = Field(default=0.03, gt=0)
    """The random share of groups that is finished whatever their first scores."""


class CurriculumSettings(RecipeSection):
    level: PositiveInt | None = None
    """Fixes the level (`--level`)."""
    start: PositiveInt = 1
    """The first level, moved within `lowest` and `highest` if need be."""
    lowest: PositiveInt = 1
    """The lowest level."""
    highest: PositiveInt | None = None
    """The highest level. Default: the environment's last."""
    window: PositiveInt = 150
    """How many of the current level's latest groups are averaged."""
    min_groups: PositiveInt | None = None
    """Groups needed before a move. Default: half the window, and at least 10."""
    up_above: Share = 0.8
    """The level goes up when the average pass rate is above this."""
    up_at_threshold: bool = False
    """It also goes up when the average is exactly `up_above`."""
    down_below: Share = 0.2
    """The level goes down when the average is below this. 0: never."""

    retire_solved: bool = False
    """Later passes over a task file skip the tasks that a whole group has solved."""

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
    """The levels to evaluate. Default: `curriculum.level`, or else all that it can reach."""
    file: Source | None = None
    """A file or Hub dataset of tasks, in place of generated ones."""
    temperature: float | None = Field(default=0.6, ge=0)
    """0 is greedy. The other sampling settings are those of `sampling`."""
    samples: PositiveInt = 1
    """Completions per task, for pass@k (`--samples`)."""
    against: str | None = None
    """A policy to compare with (`--against`), or `base` for the model without an adapter."""
    every: PositiveInt = 25
    """`run` evaluates at the start, after a warm start, every so many rounds, and at the end."""


class CurateSettings(RecipeSection):
    where: list[str] = []
    """SQL conditions, as in `export --where`. A row stays if all of them are true."""
    min_pass_rate: Share | None = None
    """Removes tasks whose pass rate, over all of one policy's samples, is below this."""
    max_pass_rate: Share | None = None
    """Removes tasks whose pass rate is above this."""
    overlap: list[Source] = []
    """Test sets. Removes rows that share a sequence of words with one of their prompts."""
    overlap_words: int = Field(default=13, ge=4, le=100)
    """The length of that sequence."""
    cut_off: bool = False
    """Removes completions that reached the token limit."""
    min_reply_tokens: PositiveInt | None = None
    """Removes completions with fewer tokens."""
    min_reply_chars: PositiveInt | None = None
    """Removes completions with fewer characters."""
    max_reply_tokens: PositiveInt | None = None
    """Removes completions with more tokens."""
    max_reply_chars: PositiveInt | None = None
    """Removes completions with more characters."""
    looping: bool = False
    """Removes completions that mostly repeat themselves."""
    looping_share: float = Field(default=0.5, gt=0, lt=1)
    """The share of a completion's n-grams that may be repeats."""
    looping_words: int = Field(default=20, ge=2, le=100)
    """Their length, in words and punctuation marks. Short ones also count lists and tables, whose
    lines look alike."""
    majority_vote: str | None = None
    """Leaves the completions that agree with most of their task's: in the final `answer`, the whole
    `reply`, one field (`fields.NAME`) or all `fields`."""
    min_agreement: Share = 0.5
    """The least share of a task's samples that wins a vote. It always takes two."""
    vote_ties: Literal["remove", "keep", "random"] = "remove"
    """Of answers that tie for the most votes, none stays, all do, or one that `seed` picks."""
    vote_as_math: bool | None = None
    """Counts mathematically equal answers together. Default: in a vote on `answer`."""
    best_of_n: bool = False
    """Leaves each task's completion with the highest score, then reward, of those that passed."""
    shortest_correct: bool = False
    """Leaves each task's shortest completion of those that passed."""
    top: PositiveInt = 1
    """How many completions of a task `best_of_n` and `shortest_correct` leave."""
    copied_groups: bool = False
    """Removes groups that have the prompt and all the completions of another."""
    exact_duplicates: bool = False
    """Removes rows that have the prompt and completion of an earlier row, in any group."""
    near_duplicates: bool = False
    """Removes rows whose completion is nearly that of an earlier row."""
    similarity: float = Field(default=0.8, ge=0.3, le=1)
    """The Jaccard similarity from which two completions are near duplicates."""
    max_groups_per_task: PositiveInt | None = None
    """Leaves at most this many groups with one prompt."""
    max_per_task: PositiveInt | None = None
    """Leaves at most this many rollouts with one prompt."""
    balance: list[Literal["level", "env"]] = []
    """Leaves equally many groups of each level, each environment, or each pair of the two."""
    balance_ratio: float = Field(default=1.0, ge=1)
    """With `balance`, each may have this many times the groups of the smallest."""
    seed: int = 0
    """Breaks ties in the choice of a task's completions, in the limits and in `balance`."""

    @field_validator("where", "overlap", "balance", mode="before")
    @classmethod
    def _one_or_several(cls, value: Any) -> Any:
        return [value] if isinstance(value, str | dict) else [] if value is None else value

    @model_validator(mode="after")
    def _is_a_band(self) -> Self:
        if self.max_pass_rate is not None and (self.min_pass_rate or 0) > self.max_pass_rate:
            raise ValueError("min_pass_rate is above max_pass_rate, so no task could stay")
        for unit in ("reply_tokens", "reply_chars"):
            least, most = getattr(self, f"min_{unit}"), getattr(self, f"max_{unit}")
            if least and most and least > most:
                raise ValueError(f"min_{unit} is above max_{unit}, so no row could stay")
        return self

    @field_validator("majority_vote")
    @classmethod
    def _is_votable(cls, on: str | None) -> str | None:
        if on is not None and not re.fullmatch(r"answer|reply|fields(\..+)?", on):
            raise ValueError(f"vote on answer, reply, fields or fields.NAME, not {on!r:.60}")
        return on


class BudgetSettings(RecipeSection):
    """Of the whole run, over all its starts, with every model that it asks."""

    tokens: PositiveInt | None = None
    """Prompt tokens, once per request, plus completion tokens with their reasoning."""
    dollars: PositiveFloat | None = None
    """The tokens at each model's `price`, plus the hours at `dollars_per_hour`."""
    hours: PositiveFloat | None = None
    """The time that rollmill has been running."""
    dollars_per_hour: NonNegativeFloat = 0.0
    """What the machines cost."""


class RaySettings(RecipeSection):
    address: str = "auto"
    """The head's `HOST:PORT`, `auto` for this machine's cluster, or `off` (`--ray`). `ray://` does
    not work."""
    workers: PositiveInt | None = None
    """Default: as many as fit, also on nodes that join later. Give a number if the autoscaler
    should add nodes."""
    gpus: NonNegativeInt | None = None
    """GPUs per worker. Default: those of one copy of each model that it runs."""
    cpus: PositiveFloat | None = None
    """CPUs per worker. Default: 1 with GPUs, or else all of the smallest node's."""
    files: list[str] = []
    """Files or folders that your environment reads, relative to its file."""
    wait_s: PositiveFloat = 600
    """The run stops after this long without a worker. Loading a model does not count."""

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
    """The team. Default: that of the API key."""
    name: str | None = None
    """The run's name there. Default: the folder's."""


class Recipe(RecipeSection):
    env: SerializeAsAny[EnvSettings]
    """The environment, which makes the tasks and scores the completions."""
    seed: int = 0
    """Decides the tasks and the training order. If you set it, it decides the sampling too."""
    groups: PositiveInt | None = None
    """Groups to sample; in `run`, per round. Default: in `generate`, a whole task file; otherwise
    100 times `keep`, or 64."""
    keep: PositiveInt | None = None
    """Stop sampling once this many groups are kept."""
    rounds: PositiveInt = 1
    """Rounds of sampling and training in `run`, besides a warm start."""
    max_staleness: NonNegativeInt = 0
    """In `run`, how many policy versions a token may lag behind training, and so for how many
    rounds an unfinished group may carry over. 0: each round waits for all its groups."""
    take_turns: bool | None = None
    """Whether the engines free their GPU memory while the trainer works. Default: if they share a
    GPU with it, which the [plan](gpu.md#the-plan) decides."""
    max_format_error_rate: Share = 0.95
    """Sampling stops if a larger share of the completions is in the wrong format, after at least 16
    groups and 64 completions. 1: never."""
    policy: PolicySettings
    """The model that is sampled and trained, and its engine."""
    judge: JudgeSettings | None = None
    """The model that scores completions, in an environment that needs one."""
    rewriter: AuxiliarySettings | None = None
    """The model that rewrites tasks, as in `infinite-math`."""
    simulated_user: AuxiliarySettings | None = None
    """The model that plays the user in a conversation, as in `simulated-user`."""
    teacher: TeacherSettings | None = None
    """The model whose log-probabilities of the sampled tokens are stored, for distillation."""
    sampling: SamplingSettings = SamplingSettings()
    """How completions are sampled."""
    filter: FilterSettings = FilterSettings()
    """Which groups are kept."""
    screen: ScreenSettings = ScreenSettings()
    """Stops groups early that are unlikely to be kept."""
    curriculum: CurriculumSettings = CurriculumSettings()
    """How the level of the tasks changes."""
    warm_start: WarmStartSettings = WarmStartSettings()
    """SFT on the environment's worked answers, as round 0 of `run`."""
    train: TrainSettings = TrainSettings()
    """The trainer."""
    evaluation: EvaluationSettings = EvaluationSettings()
    """Evaluation on held-out tasks."""
    curate: CurateSettings | None = None
    """The steps of `rollmill curate`. No other command reads them."""
    budget: BudgetSettings = BudgetSettings()
    """Limits on what the whole run spends, across restarts."""
    batch: bool | None = None
    """Send the policy's and the judge's requests through the provider's batch API (`--batch`), as
    far as they use the engine `openai`. `false` sends none, whatever a model's own `batch` says."""
    ray: RaySettings | None = None
    """Sampling and scoring on a Ray cluster."""
    wandb: WandbSettings | None = None
    """Logging to Weights & Biases."""
    labels: Source | None = None
    """Labelled pairs, for `calibrate` (`--labels`)."""
    mirror: Annotated[str, AfterValidator(mirror_url)] | None = None
    """A URL or folder that keeps a copy of the run, to resume and read from (`--mirror`)."""
    seal_after_s: float = Field(default=300, gt=0)
    """The longest that finished work waits in the journal before it is written to Parquet, and so
    mirrored."""

    @property
    def group_limit(self) -> int:
        return self.groups or (self.keep * _GROUPS_PER_KEPT if self.keep else 64)
