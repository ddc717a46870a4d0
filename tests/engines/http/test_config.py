"""Addresses, keys, headers and proxies. A name under .invalid is only ever given to a proxy."""

import asyncio
import os
import socketserver
import ssl
import subprocess
import tempfile
import threading

import pytest

from rollmill.pipeline.engines.http.client import Server
from rollmill.pipeline.engines.http.config import ClientConfig
from rollmill.pipeline.recipe.engine import EngineSettings
from support.runs import read, snapshot
from support.scripted_server import error

KEY = "a-key-0123456789"


@pytest.fixture
def generate(cli):
    def run(*arguments, code=0):
        model = ["--engine=openai", "--model=scripted", "--groups=1", "--out=run"]
        return cli("generate", "letter-counting", *model, *arguments, code=code)

    return run


@pytest.fixture
def heard(server):
    requests = []

    async def note(request, body):
        requests.append(request)

    server.intercept = note
    return requests


def test_the_sdk_sends_the_requests_and_reads_its_variables(generate, server, heard, monkeypatch):
    for name in ("API_KEY", "ORG_ID", "PROJECT_ID", "ADMIN_KEY"):
        monkeypatch.setenv(f"OPENAI_{name}", name.lower())
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Team: ours")
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    generate()
    names = ("Authorization", "OpenAI-Organization", "OpenAI-Project", "X-Team")
    assert [heard[0].headers[n] for n in names] == [
        "Bearer api_key",
        "org_id",
        "project_id",
        "ours",
    ]
    assert heard[0].headers["User-Agent"].startswith("AsyncOpenAI/")


DEPLOYMENT = "/openai/deployments/scripted/chat/completions?api-version=2025-04-01"


@pytest.mark.parametrize(
    ("address", "variables", "path", "header"),
    [
        ("?api-version=2025-04-01", ["API_KEY"], DEPLOYMENT, "api-key"),
        (DEPLOYMENT, ["API_KEY"], DEPLOYMENT, "api-key"),
        (None, ["API_KEY", "VERSION"], DEPLOYMENT, "api-key"),
        (None, ["AD_TOKEN", "VERSION"], DEPLOYMENT, "Authorization"),
        (None, ["API_KEY"], "/openai/v1/chat/completions", "Authorization"),
    ],
)
def test_azure(generate, server, heard, monkeypatch, address, variables, path, header):
    root = server.url.removesuffix("/v1")
    monkeypatch.setenv(f"AZURE_OPENAI_{variables[0]}", KEY)
    if "VERSION" in variables:
        monkeypatch.setenv("OPENAI_API_VERSION", "2025-04-01")
    if address is None:
        monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", root + "/")
    generate(*(["--base-url", root + address] if address else []))
    assert heard[0].path_qs == path and heard[0].headers[header].endswith(KEY)


def test_azures_key_goes_to_no_other_server(generate, server, heard, monkeypatch):
    monkeypatch.setenv("AZURE_OPENAI_API_KEY", KEY)
    monkeypatch.setenv("OPENAI_API_VERSION", "2025-04-01")
    generate("--base-url", server.url)
    assert heard[0].path_qs == "/v1/chat/completions" and KEY not in str(heard[0].headers)


def test_headers_come_from_the_environment_and_are_never_stored(generate, server, monkeypatch):
    seen = []

    async def echo(request, body):
        seen.append(request.headers.getall("Authorization"))
        return error(400, f"{KEY} is over its context length") if len(seen) == 1 else None

    server.intercept = echo
    where = ["--base-url", server.url, "--set"]
    refused = generate(*where, f"policy.headers={{authorization: Basic {KEY}}}", code=2).message
    assert "name of an environment variable" in refused and KEY not in refused
    named = [*where, "policy.headers={authorization: GATEWAY}"]
    assert "GATEWAY, which is unset" in generate(*named, code=2).message
    monkeypatch.setenv("GATEWAY", f"Basic {KEY}")
    generate(*named)
    assert seen == [[f"Basic {KEY}"]] * 2 and "[key] is over" in read("run")[0]["error"]
    assert not any(KEY.encode() in path.read_bytes() for path in snapshot("run"))


def test_a_password_in_the_environments_address_is_never_stored(generate, server, monkeypatch):
    async def refuse_once(request, body):
        return error(400, "context length") if len(server.bodies) == 1 else None

    server.intercept = refuse_once
    monkeypatch.setenv("OPENAI_BASE_URL", server.url.replace("//", f"//me:{KEY}@"))
    generate()
    assert read("run")[0]["error"] == f"{server.url} answered 400: context length"


def test_certificates_are_checked_against_those_of_the_environment(
    generate, server, new_server, monkeypatch, tmp_path
):
    (folder := tmp_path / "certificates").mkdir()
    certificate, key, missing = folder / "own.pem", tmp_path / "key", tmp_path / "missing"
    make = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes "
        "-subj /CN=scripted -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run([*make.split(), "-keyout", key, "-out", certificate], check=True)
    subprocess.run(["openssl", "rehash", folder], check=True)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(certificate, key)
    secure = new_server("scripted", None, 0, None, tls)

    for name in ("SSL_CERT_FILE", "SSL_CERT_DIR"):
        monkeypatch.delenv(name, raising=False)
    assert "CERTIFICATE_VERIFY_FAILED" in generate("--base-url", secure.url, code=2).message
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    generate("--base-url", secure.url, "--out=by-file")
    monkeypatch.setenv("SSL_CERT_FILE", str(missing))
    generate("--base-url", server.url, "--out=without-tls")
    monkeypatch.setenv("SSL_CERT_DIR", str(folder))
    generate("--base-url", secure.url, "--out=by-folder")
    assert len(secure.bodies) == 2


def test_the_environments_proxy_is_used(generate, server, heard, monkeypatch):
    monkeypatch.setenv("all_proxy", f"socks5://127.0.0.1:{server.port}")  # often set beside it
    monkeypatch.setenv("http_proxy", f"http://a:b@127.0.0.1:{server.port}")
    generate("--base-url", "http://models.invalid/v1")
    assert (heard[0].host, heard[0].headers["Proxy-Authorization"]) == (
        "models.invalid",
        "Basic YTpi",
    )
    monkeypatch.setenv("no_proxy", ".invalid")
    assert not ClientConfig("http://models.invalid", EngineSettings(model="any")).is_proxied


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_loopback_never_goes_through_a_proxy(generate, server, new_server, monkeypatch, host):
    proxy = new_server()
    for name in ("http_proxy", "ALL_PROXY"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{proxy.port}")
    monkeypatch.setenv("no_proxy", "example.invalid")
    generate("--base-url", f"http://{host}:{server.port}")
    assert (len(server.bodies), proxy.bodies) == (1, [])


def test_a_proxy_never_sees_the_key_of_an_https_server(generate, monkeypatch):
    heard = []

    class Proxy(socketserver.BaseRequestHandler):
        def handle(self):
            heard.append(self.request.recv(65536).decode())
            self.request.sendall(b"HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\n\r\n")

    with socketserver.TCPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        monkeypatch.setenv("https_proxy", f"http://127.0.0.1:{proxy.server_address[1]}")
        monkeypatch.setenv("no_proxy", "example.invalid")
        monkeypatch.setenv("OPENAI_API_KEY", KEY)
        result = generate("--base-url", "https://models.invalid/v1", code=2)
        proxy.shutdown()
    assert "the proxy" in result.message
    assert heard[0].startswith("CONNECT") and KEY not in "".join(heard)


def test_a_server_on_a_unix_socket_has_all_its_routes(new_server):
    async def ask(address):
        server = Server(address, EngineSettings(model="any"))
        try:
            await server.fetch(server.root + "/sleep?level=1", {})
            return await server.fetch_json("/models", None, lambda reply: reply["data"][0]["id"])
        finally:
            await server.close()

    with tempfile.TemporaryDirectory() as folder:  # pytest's own is too long for a socket
        scripted = new_server("scripted", None, 0, f"{folder}/socket")
        assert asyncio.run(ask(scripted.url)) == "scripted" and scripted.asleep


def test_prefect_on_loopback_is_reached_without_the_proxy(server, new_server, monkeypatch):
    from prefect.settings import PREFECT_API_URL, temporary_settings

    from rollmill.flows.orchestration import server as prefect_server

    proxy = new_server()
    proxy.stop()
    for name, value in {"http_proxy": f"http://127.0.0.1:{proxy.port}", "no_proxy": ""}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("NO_PROXY", "")
    monkeypatch.setattr(prefect_server, "_WAIT_S", 0)
    with temporary_settings({PREFECT_API_URL: (url := server.url.removesuffix("/v1"))}):
        prefect_server.wait_for_server(url)
    assert "127.0.0.1" in os.environ["no_proxy"].split(",")
