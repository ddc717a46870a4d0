"""Real Ray nodes on loopback, which cannot see the driver's files."""

import fcntl
import json
import os
import re
import secrets
import shutil
import socket
import struct
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest

from support.runs import wait_until

ADDRESS = "127.0.0.1:6379"
APART = ["unshare", *["--map-root-user"] * (os.getuid() != 0), "--net", "--pid", "--mount-proc"]
_RAY = str(Path(sys.executable).with_name("ray"))
_SET_INTERFACE_FLAGS, _UP = 0x8914, 1
_QUICK_TO_MISS_A_NODE = {"health_check_period_ms": 1000, "health_check_failure_threshold": 3}


def can_run():
    tools = find_spec("ray") and shutil.which("unshare")
    return tools and subprocess.run([*APART, "--fork", "true"], capture_output=True).returncode == 0


def run_isolated(checks, *options):
    """Runs a file of tests where only loopback can be reached, and no process outlives them."""
    if not can_run():
        assert not os.environ.get("CI"), "these tests need Ray and namespaces"
        pytest.skip("needs Ray and Linux namespaces")
    with tempfile.TemporaryDirectory(prefix="ray") as folder:  # short, as it holds sockets
        inner = [sys.executable, "-m", "pytest", checks, "-q", "--durations=0", "--tb=short"]
        inner += [*options, "--basetemp", f"{folder}/pytest"]
        env = {name: own for name, own in os.environ.items() if not name.startswith("RAY_")}
        env |= {"OUTER_NETWORK": str(Path("/proc/self/ns/net").readlink()), "RAY_TMPDIR": folder}
        env |= {"RAY_USAGE_STATS_ENABLED": "0", "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
        env["HYPOTHESIS_NO_PLUGINS"] = "1"  # one is of trio, which support/startup hides
        env["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
        reaper = ["sh", "-c", '"$@"; exit $?', "sh"]
        command = [*APART, "--kill-child", *reaper, *inner]
        done = subprocess.run(command, env=env, timeout=1200, stdout=subprocess.PIPE, text=True)
    print(done.stdout)
    if done.returncode:
        failed = re.findall(r"(?m)^(?:FAILED|ERROR) \S*?(\w+(?: - .*)?)$", done.stdout)
        pytest.fail("; ".join(failed) or f"exit code {done.returncode}")


def enter_own_network():
    here = str(Path("/proc/self/ns/net").readlink())
    assert os.environ.get("OUTER_NETWORK", here) != here, "these tests need run_isolated"
    with socket.socket() as own:
        fcntl.ioctl(own, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))


class Node:
    """Number 1 is the head. Any other has processes of its own, which all die with it."""

    def __init__(self, number, hidden, gpu=None):
        self.name = f"node-{number}"
        self.temp = Path(os.environ["RAY_TMPDIR"], self.name)
        self.temp.mkdir()
        command = [_RAY, "start", "--block", "--num-cpus=1", "--num-gpus=1"]
        command += [f"--object-store-memory={80 << 20}", "--disable-usage-stats"]
        command += ["--include-log-monitor=false"]
        command += [f"--min-worker-port={10 + number}000", f"--max-worker-port={10 + number}999"]
        apart = ["unshare", "--mount"]
        if number == 1:
            command += ["--head", "--include-dashboard=false", "--port=6379", "--no-monitor"]
            command += [f"--system-config={json.dumps(_QUICK_TO_MISS_A_NODE)}"]
        else:
            command += [f"--address={ADDRESS}", f"--node-ip-address=127.0.0.{10 + number}"]
            apart += ["--pid", "--mount-proc", "--kill-child"]
        hide = ["sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', hidden]
        env = {"NODE": self.name, "TMPDIR": str(self.temp), "PYTHONUNBUFFERED": "1"}
        env |= {"CUDA_VISIBLE_DEVICES": gpu or str(number)}
        env |= {"RAY_worker_niceness": "0"}  # or any other test starves the workers
        # Our actors have a runtime_env, so they could not use a worker that Ray started ahead.
        env |= {"RAY_enable_worker_prestart": "0", "RAY_prestart_worker_first_driver": "0"}
        log = self.temp / "start.log"
        with log.open("w") as output:
            self._process = subprocess.Popen(
                [*apart, *hide, *command], env=os.environ | env, stdout=output, stderr=output
            )
        wait_until(lambda: "runtime started" in log.read_text() or self._process.poll() is not None)
        assert self._process.poll() is None, log.read_text()

    def kill(self):
        self._process.kill()
        self._process.wait()


def processes(word):
    """Of this test's own namespace."""
    listed = psutil.process_iter(["cmdline"])
    return [own for own in listed if any(word in part for part in own.info["cmdline"] or ())]
