"""Runs inside/checks.py on a cluster of its own."""

import os
from pathlib import Path

import pytest

from support.ray_nodes import run_isolated


@pytest.mark.slow
def test_on_two_nodes():
    """`CLUSTER_CHECKS=words` chooses among them, as pytest's -k does."""
    checks = Path(__file__).with_name("inside") / "checks.py"
    run_isolated(checks, "-k", os.environ.get("CLUSTER_CHECKS", ""))
