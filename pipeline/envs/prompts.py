"""The `prompts` environment: a prompt for each row of a file, with rewards or without."""

from rollmill.pipeline.envs.rewards_only import RewardsOnly, RewardsSettings
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.recipe.section import RewardTerm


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
