"""A real Prefect server on loopback, and Prefect's own commands against it."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import psutil

from support.runs import wait_until

PREFECT = str(Path(sys.executable).with_name("prefect"))
_FINAL = ("COMPLETED", "FAILED", "CRASHED", "CANCELLED")


class Prefect:
    def __init__(self, url, home):
        # Prefect reads its settings on import, which must come after the tests have set them.
        from prefect.client.base import PrefectHttpxSyncClient

        self.url, self.home = f"{url}/api", home
        # It asks again after a 503, which the server sends whenever two writes meet in SQLite.
        self._client = PrefectHttpxSyncClient(
            base_url=self.url, trust_env=False, timeout=120, headers={"Connection": "close"}
        )
        self.env = {
            **os.environ,
            "PREFECT_API_URL": self.url,
            "PREFECT_RUNNER_POLL_FREQUENCY": "2",
            "PREFECT_WORKER_QUERY_SECONDS": "2",
        }

    def ask(self, path, body=None):
        return self._client.request("GET" if body is None else "POST", path, json=body).json()

    def list(self, things, **filters):
        return self.ask(f"{things}/filter", filters)

    def wait_for(self, things, is_wanted):
        wait_until(lambda: time.sleep(1) or any(map(is_wanted, self.list(things, limit=1))), 300)

    def command(self, *arguments, cwd=None):
        command = [PREFECT, "--no-prompt", *arguments]
        done = subprocess.run(command, env=self.env, cwd=cwd, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr

    def run(self, deployment, **parameters):
        command = [PREFECT, "deployment", "run", deployment, "--params", json.dumps(parameters)]
        command += ["--watch", "--watch-interval", "1", "--watch-timeout", "300"]
        return subprocess.run(command, env=self.env, capture_output=True, text=True)

    def submit(self, deployment, env=None, in_temporary_folder=False, **parameters):
        """As the UI does, which spares the start of Prefect's command."""
        found = self.ask(f"deployments/name/{deployment}")
        variables = {"env": found["job_variables"]["env"] | env} if env else {}
        variables |= {"working_dir": None} if in_temporary_folder else {}
        body = {"parameters": parameters, "job_variables": variables}
        body["state"] = {"type": "SCHEDULED"}
        return self.ask(f"deployments/{found['id']}/create_flow_run", body)["id"]

    def retry(self, flow_run):
        """As the UI's button does."""
        state = {"type": "SCHEDULED", "name": "AwaitingRetry"}
        assert self.ask(f"flow_runs/{flow_run}/set_state", {"state": state})["status"] == "ACCEPT"

    def newest(self):
        return max(self.list("flow_runs"), key=lambda flow_run: flow_run["created"])

    def logs(self, flow_run):
        return self.list("logs", logs={"flow_run_id": {"any_": [flow_run]}})

    def ended(self, flow_run):
        def final():
            time.sleep(0.4)  # each question costs the server CPU
            found = self.ask(f"flow_runs/{flow_run}")
            return found["state_type"] in _FINAL and found

        return wait_until(final, 240)

    def stored(self):
        """Every byte of the database, with its write-ahead log."""
        return b"".join(file.read_bytes() for file in (self.home / "prefect").glob("prefect.db*"))

    @contextmanager
    def running(self, command, folder, **env):
        """A worker or `rollmill serve`, with its output in FOLDER/output.log."""
        with (folder / "output.log").open("w") as log:
            process = psutil.Popen(
                command,
                env=self.env | env,
                cwd=folder,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        try:
            yield process
        finally:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
