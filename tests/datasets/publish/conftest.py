import os

import pytest
from huggingface_hub import constants, get_session

from rollmill.pipeline.datasets.publish import destinations
from support.writable_hub import TOKEN, WritableHub


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    """Every test has its own Hub, so that none can reach the real one."""
    with WritableHub() as server:
        own = {"HF_ENDPOINT": server.url, "HF_TOKEN": TOKEN, "HF_HUB_DISABLE_XET": "1"}
        own["HF_HOME"] = str(tmp_path / "hf")
        for name, value in own.items():
            monkeypatch.setenv(name, value)
        server.env = own | {name: os.environ.get(name, "") for name in ("PATH", "PYTHONPATH")}
        server.env["HF_HUB_DISABLE_TELEMETRY"] = "1"
        # The client read these on import.
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hf" / "hub"))
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "hf" / "token"))
        monkeypatch.setattr(destinations, "FIRST_WAIT_S", 0.001)

        def stay_here(request):
            if not str(request.url).startswith(f"{server.url}/"):
                pytest.fail(f"A request was meant for {request.url}")

        hooks = get_session().event_hooks
        monkeypatch.setitem(hooks, "request", [stay_here, *hooks["request"]])
        yield server
        server.shutdown()


@pytest.fixture
def run(cli, on_server):
    cli("generate", *on_server, "--groups", 12, "--group-size", 4, "--out", "run")
    return "run"
