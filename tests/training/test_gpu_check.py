"""`make check-gpu` at its small size, on the CPU."""

import importlib

import pytest

from rollmill.pipeline.engines.embedded.adapters import LoraSwitcher
from rollmill.pipeline.models import prefix_tree
from support.paths import ROOT


@pytest.fixture
def check(monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    script = importlib.import_module("gpu_check")

    def run(**changes):
        for name, value in changes.items():
            monkeypatch.setattr(script, name, value)
        return script.main(["--small"]), capsys.readouterr().out.splitlines()

    return run


def test_every_check_passes(check):
    code, lines = check()
    assert code == 0 and sum(line.startswith("ok") for line in lines) == 4
    assert sum("tokens/s" in line for line in lines) == 2


def test_an_ignored_adapter_and_a_wrong_gradient_fail(check, monkeypatch):
    def with_half_the_gradient(*given, gather=prefix_tree._gather):
        return (gather(*given) + gather(*given).detach()) / 2

    monkeypatch.setattr(LoraSwitcher, "switch_to", lambda *_: True)
    monkeypatch.setattr(prefix_tree, "_gather", with_half_the_gradient)
    code, lines = check(STEPS={})
    sampler, rows = (line for line in lines if line.startswith("FAILED"))
    assert code == 1 and "sampler against trainer" in sampler and "by row attention" in rows
