# ruff: noqa
# fmt: off
from rollmill.pipeline.store.check import refuse_damaged_policy as refuse_damaged_policy  # forwarded
__all__ = ['refuse_damaged_policy']
