"""The sections in the page's order."""

from rollmill.pipeline.datasets.report.database import ReportDatabase
from rollmill.pipeline.datasets.report.elements import PageSection
from rollmill.pipeline.datasets.report.sections.cost import cost
from rollmill.pipeline.datasets.report.sections.episodes import episodes
from rollmill.pipeline.datasets.report.sections.learning import learning_curve, training
from rollmill.pipeline.datasets.report.sections.sampling import (
    errors,
    funnel,
    ladder,
    lengths,
    pass_rates,
)
from rollmill.pipeline.datasets.report.sections.time_use import time_use

# With what the page says in place of each, if it has no data.
_SECTIONS = (
    (learning_curve, "a learning curve (no policy was evaluated)"),
    (ladder, "a ladder (the level never moved)"),
    (pass_rates, "pass rates (no training group has an absolute score)"),
    (funnel, "a funnel (the run has no rollouts)"),
    (errors, None),
    (episodes, None),
    (lengths, None),
    (training, None),
    (time_use, None),
    (cost, "costs (no tokens or times are stored)"),
)


def build_sections(database: ReportDatabase) -> tuple[list[PageSection], list[str]]:
    """Those that have data, and the notes on the others."""
    built = [(build(database), note) for build, note in _SECTIONS]
    sections = [section for section, _ in built if section]
    absent = [note for section, note in built if note and not section]
    return sections, [] if database.is_unscored else absent
