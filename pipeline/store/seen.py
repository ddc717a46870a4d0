# ruff: noqa
# fmt: off
from rollmill.pipeline.store.tasks import SeenTasks as SeenTasks  # forwarded
__all__ = ['SeenTasks']
