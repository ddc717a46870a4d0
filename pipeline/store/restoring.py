# ruff: noqa
# fmt: off
from rollmill.pipeline.store.mirror import restore as restore  # forwarded
__all__ = ['restore']
