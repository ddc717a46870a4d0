"""The `prompts` environment: a prompt for each row of a file, with rewards or without."""

from rollmill.pipeline.envs.columns.prompts import PROMPT_COLUMNS
from rollmill.pipeline.envs.rewards_only import RewardsOnly, RewardsSettings
from rollmill.pipeline.envs.task import Task
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.inputs.column_names import KnownColumns, list_names
from rollmill.pipeline.inputs.rows import BadRowError, Row
from rollmill.pipeline.recipe.section import RewardTerm

_PROMPTS = KnownColumns(PROMPT_COLUMNS)


class PromptsSettings(RewardsSettings):
    rewards: list[RewardTerm] = []
    """The rewards that decide the score (`--reward`). Default: none, and the rows are unscored."""


class Prompts(RewardsOnly):
    Settings = PromptsSettings

    def __init__(self, settings: PromptsSettings) -> None:
        super().__init__(settings)
        if not settings.rewards:
            self.score_kind = "none"
            if settings.shaping:
                raise InputError("env.shaping adds to a score, so it needs env.rewards.")

    def task_from(self, row: Row) -> Task:
        if row.prompt is None and not _PROMPTS.count_in([*row.fields, *row.columns]):
            lack = "has no `prompt`, `question` or `messages`"
            remedy = "To make the prompt from other columns, give --template 'Summarise: {NAME}'"
            if row.delimiter is None or row.source is None:
                raise BadRowError(f"it {lack}. {remedy}")
            # A table's rows all have the same columns, so skipping this one would not help.
            raise InputError(f"{row.source.path} {lack}, but {list_names(row.fields)}. {remedy}.")
        return super().task_from(row)
