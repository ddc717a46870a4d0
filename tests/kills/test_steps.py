"""The kill tests name code in strings. After a rename, these say quickly which one is stale."""

import pkgutil
from importlib.util import find_spec

import pytest

from support.kills.scenarios import Flow
from support.kills.steps import STEPS

FUNCTIONS = {name for step in STEPS.values() for name in (step.function, step.inside) if name}


@pytest.mark.parametrize("name", sorted(FUNCTIONS))
def test_each_function_that_a_step_names_exists(name):
    assert callable(pkgutil.resolve_name(name))


def test_each_step_that_another_follows_exists():
    assert {step.follows for step in STEPS.values() if step.follows} <= STEPS.keys()


def test_each_module_that_is_imported_before_the_fork_exists():
    assert [name for name in Flow.modules if not find_spec(name)] == []
