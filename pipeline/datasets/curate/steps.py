"""The steps in their order, each under the reason that it gives. funnel.sql has the same order."""

from collections.abc import Callable
from typing import NamedTuple

from rollmill.pipeline.datasets.curate import conditions, duplicates, quotas
from rollmill.pipeline.datasets.curate.ledger import Ledger
from rollmill.pipeline.datasets.curate.looping import remove_looping
from rollmill.pipeline.datasets.curate.near_duplicates import remove_near_duplicates
from rollmill.pipeline.datasets.curate.overlap import remove_overlap
from rollmill.pipeline.recipe.schema import CurateSettings


class Step(NamedTuple):
    reason: str
    apply: Callable[[Ledger, str, CurateSettings], None]
    switches: tuple[str, ...]
    """The fields that turn it on."""


STEPS = (
    Step("condition", conditions.remove_by_condition, ("where",)),
    Step("pass_rate", conditions.remove_outside_band, ("min_pass_rate", "max_pass_rate")),
    Step("eval_overlap", remove_overlap, ("overlap",)),
    Step("cut_off", conditions.remove_cut_off, ("cut_off",)),
    Step("too_long", conditions.remove_too_long, ("max_reply_tokens", "max_reply_chars")),
    Step("looping", remove_looping, ("looping",)),
    Step("copied_group", duplicates.remove_copied_groups, ("copied_groups",)),
    Step("duplicate", duplicates.remove_exact_duplicates, ("exact_duplicates",)),
    Step("near_duplicate", remove_near_duplicates, ("near_duplicates",)),
    Step("task_limit", quotas.limit_per_task, ("max_groups_per_task", "max_per_task")),
    Step("balance", quotas.balance, ("balance",)),
)


def chosen_steps(settings: CurateSettings) -> list[Step]:
    changed = settings.model_dump(exclude_defaults=True)
    return [step for step in STEPS if any(name in changed for name in step.switches)]
