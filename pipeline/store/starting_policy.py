# ruff: noqa
# fmt: off
from rollmill.pipeline.store.policies import copy_policy as copy_policy  # forwarded
from rollmill.pipeline.store.policies import inherited_policy as inherited_policy  # forwarded
from rollmill.pipeline.store.policies import loadable_policy as loadable_policy  # forwarded
from rollmill.pipeline.store.policies import starting_policy as starting_policy  # forwarded
__all__ = ['copy_policy', 'inherited_policy', 'loadable_policy', 'starting_policy']
