"""The step `where`, with the conditions of `export`."""

import logging
from typing import Any

import numpy as np
import polars as pl

from rollmill.pipeline.datasets.curate.database import CurationDatabase
from rollmill.pipeline.datasets.parts import TablePart
from rollmill.pipeline.datasets.table.condition import Condition
from rollmill.pipeline.datasets.table.table import TableOptions, open_table
from rollmill.pipeline.recipe.schema import CurateSettings
from rollmill.schemas.tables import SCHEMAS

log = logging.getLogger(__name__)


def remove_by_condition(db: CurationDatabase, reason: str, settings: CurateSettings) -> None:
    for text in settings.where:
        db.remove_ids(reason, iter([pl.Series(_not_met(db, text))]))


def _not_met(db: CurationDatabase, text: str) -> np.ndarray[Any, Any]:
    condition, stored = Condition(text, db.connection), db.connection.view("rollouts")
    plain = {own[0] for own in condition.references}.intersection(SCHEMAS["rollouts"].names)
    fields = plain.intersection(map(str.lower, db.json_keys("rollouts", "fields")))
    for name in db.json_keys("tasks", "columns"):
        if name.lower() in plain - fields:
            log.warning("In --where, %s is the rollout's column. Yours is columns.%s.", name, name)
    if condition.fits(stored) and not fields:  # which spares reading every row in Python
        return condition.not_met(stored)
    sources = [parent.source for parent in db.parents]
    parts = [
        [TablePart("rollouts", str(file.path)) for file in parent.files["rollouts"]]
        for parent in db.parents
    ]
    with open_table(sources, TableOptions(where=text, for_curation=True), parts) as table:
        return np.flatnonzero(~table.meets_condition())
