import gc
import json
import os
import signal
import sys
import threading
from dataclasses import dataclass
from pathlib import Path

import certifi
import pytest
from hypothesis import settings

from rollmill.flows.cli.main import main
from rollmill.pipeline.engines.http import pool
from rollmill.pipeline.store import run_settings
from support.dataset_hub import DatasetHub
from support.isolation import isolated
from support.paths import TESTS
from support.scripted_server import ScriptedServer

# Read when the Hub's client is imported, which is before any fixture runs.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

_PEM_END = "-----END CERTIFICATE-----\n"
# They have the longest files. Begun last, one would run on while the other worker stood idle.
LONGEST_FIRST = (
    "flows/test_deployments.py",
    "rollouts/ray",
    "kills",
    "test_manual.py",
    "training",
    "store/test_mirror.py",
)
# A test with one of these fixtures counts as marked `slow`, except in one file or so a package.
SLOW_FIXTURES = {"cli", "new_server", "tiny_model", "counter", "campaign", "browser"}
QUICK_END_TO_END = (
    "datasets/export/test_consumers.py",
    "datasets/importer/test_importer.py",
    "engines/http/test_secrets.py",
    "engines/openai/test_providers.py",
    "engines/test_manager.py",
    "flows/test_cli.py",
    "models",
    "recipe",
    "run/test_evaluate.py",
    "run/test_score.py",
    "store/test_format_1.py",
    "store/test_writer.py",
    "training/test_trainer.py",
)


def pytest_configure(config):
    # `pytest &` starts with Ctrl-C ignored, and the commands under test would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    gc.set_threshold(50_000)  # as support/startup does for the processes that tests start
    if "not cuda" in config.option.markexpr:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # these tests' tolerances are float32's


def pytest_collection_modifyitems(items):
    missing = [name for name in LONGEST_FIRST + QUICK_END_TO_END if not (TESTS / name).exists()]
    assert not missing, f"tests/conftest.py names tests that have moved: {missing}"
    names = {item.path: item.path.as_posix().removeprefix(f"{TESTS}/") for item in items}
    for item in items:
        if SLOW_FIXTURES & {*item.fixturenames} and not names[item.path].startswith(
            QUICK_END_TO_END
        ):
            item.add_marker("slow")
    items.sort(key=lambda item: [not names[item.path].startswith(one) for one in LONGEST_FIRST])


@pytest.fixture(scope="session")
def frozen():
    return {"modules": 0, "file": None}


@pytest.fixture(autouse=True)
def quick_collections(frozen, request):
    """Every training ends with a collection, which would go through all modules' objects."""
    if len(sys.modules) > frozen["modules"] + 100 or request.path != frozen["file"]:
        frozen.update(modules=len(sys.modules), file=request.path)
        gc.collect()
        gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def own_environment(tmp_path_factory):
    """Tests never touch the developer's Prefect database or keys, and send no telemetry."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("PREFECT_", "OPENAI_", "WANDB_")) or name == "VLLM_API_KEY":
                patch.delenv(name)
        patch.setenv("PREFECT_HOME", str(tmp_path_factory.mktemp("prefect")))
        patch.setenv("PREFECT_SERVER_ANALYTICS_ENABLED", "false")
        # Each of Prefect's clients would read all the certificates, and none of them uses TLS.
        certificate = tmp_path_factory.mktemp("tls") / "one.pem"
        certificate.write_text("".join(Path(certifi.where()).read_text().partition(_PEM_END)[:2]))
        patch.setenv("PREFECT_API_SSL_CERT_FILE", str(certificate))
        patch.setenv("WANDB_MODE", "offline")
        patch.setenv("DO_NOT_TRACK", "1")
        patch.setenv("PYTHONPATH", str(TESTS / "support/startup"), prepend=os.pathsep)
        # Tests are seeded. A command in a process of its own needs `--seed` for that.
        patch.setattr(run_settings, "draw_seed", lambda: 0)
        # No test can see a sync, only wait for it. Commands in processes of their own still sync.
        patch.setattr(os, "fsync", os.fstat)
        yield


@pytest.fixture(scope="module", autouse=True)
def isolated_module(tmp_path_factory):
    with isolated(tmp_path_factory.getbasetemp()):
        yield


@pytest.fixture(autouse=True)
def isolated_test(tmp_path_factory):
    with isolated(tmp_path_factory.getbasetemp()):
        yield


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def message(self):
        """The one closing message of a command that failed."""
        assert "Traceback" not in self.err
        assert self.err.count("rollmill: ") == 1, self.err
        return self.err.partition("rollmill: ")[2]

    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs a command in this process, in an empty folder, and checks its exit code."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(pool, "FIRST_BACKOFF_S", 0.001)

    def run(*arguments, code=0):
        capsys.readouterr()
        result = Result(main([str(argument) for argument in arguments]), *capsys.readouterr())
        assert result.code == code, result.err
        return result

    return run


@pytest.fixture
def new_server():
    started = []

    def start(*arguments):
        started.append(ScriptedServer(*arguments))
        return started[-1]

    yield start
    for server in started:
        server.stop()


@pytest.fixture
def server(new_server):
    return new_server()


@pytest.fixture
def on_server(server):
    """The arguments of a command that counts letters on the scripted server."""
    return [
        "letter-counting",
        "--engine",
        "openai",
        "--model",
        "scripted",
        "--base-url",
        server.url,
    ]


@pytest.fixture
def hub(cli, tmp_path):
    with DatasetHub("data") as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        # The Hub's client reads its address on import, so each command is a process of its own.
        server.env = {name: os.environ.get(name, "") for name in ("PATH", "PYTHONPATH")}
        server.env |= {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path / "hf")}
        yield server
        server.shutdown()


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from support.tiny_models import make_model

    made = {}

    def get(architecture="llama"):
        if architecture not in made:
            made[architecture] = make_model(tmp_path_factory.mktemp(architecture), architecture)
        return made[architecture]

    return get


@pytest.fixture(scope="session")
def counter(tmp_path_factory):
    from support.tiny_models import make_counter

    return make_counter(tmp_path_factory.mktemp("counter"))
