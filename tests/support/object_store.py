"""A real S3-compatible server on loopback: `rclone serve s3`, which sends no telemetry."""

import os
import shutil
import socket
import subprocess

import pytest

from support.runs import free_port, wait_until

KEY, SECRET = "test-key", "test-secret"


class ObjectStore:
    """Its one bucket, `runs`, is the folder `bucket`."""

    def __init__(self, folder):
        self._program = shutil.which("rclone")
        if self._program is None:
            assert not os.environ.get("CI"), "CI must have rclone, 1.65 or later"
            pytest.skip("needs rclone, 1.65 or later")
        self._folder, self._port, self.bucket = folder, free_port(), folder / "buckets" / "runs"
        self.bucket.mkdir(parents=True)
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self._port}",
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_MAX_ATTEMPTS": "1",
        }
        self.start()

    def start(self):
        command = [self._program, "serve", "s3", self.bucket.parent, "--config", os.devnull]
        command += ["--addr", f"127.0.0.1:{self._port}", "--auth-key", f"{KEY},{SECRET}"]
        # Tests also change its files directly. At 0s, rclone spins.
        command += ["--dir-cache-time", "20ms", "--cache-dir", self._folder / "cache"]
        self._process = subprocess.Popen(command, stderr=subprocess.DEVNULL, env={})
        wait_until(self._answers)

    def stop(self):
        self._process.kill()
        self._process.wait()

    def _answers(self):
        assert self._process.poll() is None, "`rclone serve s3` needs rclone 1.65 or later"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self._port)) == 0
