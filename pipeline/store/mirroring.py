# ruff: noqa
# fmt: off
from rollmill.pipeline.store.mirror import keep_mirrored as mirroring  # forwarded
__all__ = ['mirroring']
