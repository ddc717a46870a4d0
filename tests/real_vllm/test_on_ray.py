"""Runs ray_checks.py on a cluster of its own. `make test-vllm` runs this."""

from pathlib import Path

import pytest

from support.ray_nodes import run_isolated


@pytest.mark.vllm
def test_on_two_nodes():
    run_isolated(Path(__file__).with_name("ray_checks.py"), "-m", "vllm", "--capture=no")
