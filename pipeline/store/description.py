# ruff: noqa
# fmt: off
from rollmill.pipeline.store.run_settings import describe as describe  # forwarded
__all__ = ['describe']
