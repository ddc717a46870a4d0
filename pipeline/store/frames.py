# ruff: noqa
# fmt: off
from rollmill.pipeline.store.sources import scan_table as scan  # forwarded
__all__ = ['scan']
