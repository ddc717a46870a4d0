"""Notices runs that are named together though one was made from the other."""

import logging
from collections.abc import Sequence

from rollmill.pipeline.store.sources import RunSource

log = logging.getLogger(__name__)


def warn_of_parents(sources: Sequence[RunSource]) -> None:
    """`runs/*` easily names both."""
    described = [(source.path, source.description()) for source in sources]
    places = {own["run_id"]: path for path, own in described}
    for path, own in described:
        parents = own.get("parent_ids", []) if own.get("command") == "curate" else []
        for parent in sorted(places.keys() & parents):
            log.warning(
                "%s was curated from %s, which brings back the removed rows and repeats the "
                "others. Name only one of the two.",
                path,
                places[parent],
            )
