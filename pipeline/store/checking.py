# ruff: noqa
# fmt: off
from rollmill.pipeline.store.check import CheckResult as Findings  # forwarded
from rollmill.pipeline.store.check import check as check  # forwarded
from rollmill.pipeline.store.check import run_to_check as run_to_check  # forwarded
__all__ = ['Findings', 'check', 'run_to_check']
