# ruff: noqa
# fmt: off
from rollmill.pipeline.store.tasks import lost_tasks as lost_tasks  # forwarded
__all__ = ['lost_tasks']
