# ruff: noqa
# fmt: off
from rollmill.pipeline.store.sources import warn_of_parents as warn_of_parents  # forwarded
__all__ = ['warn_of_parents']
