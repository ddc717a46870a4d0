"""Runs inside/ where nothing but loopback can be reached, and where no process outlives it."""

import os
import re
import secrets
import shutil
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest

APART = ["unshare", *["--map-root-user"] * (os.getuid() != 0), "--net", "--pid", "--mount-proc"]


def can_run():
    tools = find_spec("ray") and shutil.which("unshare")
    return tools and subprocess.run([*APART, "--fork", "true"], capture_output=True).returncode == 0


@pytest.mark.slow
def test_on_two_nodes():
    """`CLUSTER_CHECKS=words` chooses among them, as pytest's -k does."""
    if not can_run():
        assert not os.environ.get("CI"), "these tests need Ray and namespaces"
        pytest.skip("needs Ray and Linux namespaces")
    checks = Path(__file__).with_name("inside") / "checks.py"
    with tempfile.TemporaryDirectory(prefix="ray") as folder:  # short, as it holds sockets
        inner = [sys.executable, "-m", "pytest", checks, "-q", "--durations=0", "--tb=short"]
        inner += ["-k", os.environ.get("CLUSTER_CHECKS", ""), "--basetemp", f"{folder}/pytest"]
        env = {name: own for name, own in os.environ.items() if not name.startswith("RAY_")}
        env |= {"OUTER_NETWORK": str(Path("/proc/self/ns/net").readlink()), "RAY_TMPDIR": folder}
        env |= {"RAY_USAGE_STATS_ENABLED": "0", "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
        env["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
        reaper = ["sh", "-c", '"$@"; exit $?', "sh"]
        command = [*APART, "--kill-child", *reaper, *inner]
        done = subprocess.run(command, env=env, timeout=1200, stdout=subprocess.PIPE, text=True)
    print(done.stdout)
    if done.returncode:
        failed = re.findall(r"(?m)^(?:FAILED|ERROR) \S*?(\w+(?: - .*)?)$", done.stdout)
        pytest.fail("; ".join(failed) or f"exit code {done.returncode}")
