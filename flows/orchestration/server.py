"""Finds a Prefect server, or starts one for the length of a command."""

import logging
import os
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from rollmill.pipeline.errors import InputError
from rollmill.pipeline.processes.child import HOST, LocalServer
from rollmill.pipeline.proxies import bypass_proxy_for_loopback

log = logging.getLogger(__name__)

_QUIET = {
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "DO_NOT_TRACK": "1",
    "PREFECT_LOGGING_TO_API_WHEN_MISSING_FLOW": "ignore",
}
# Prefect's own temporary server would outlive a `kill -9`. This one uses the same database, so
# its runs are in the UI of the next `prefect server start`.
_SERVE = """
import sys, uvicorn
from prefect.server.api.server import create_app
uvicorn.run(create_app(ephemeral=True), host=sys.argv[1], port=int(sys.argv[2]), access_log=False)
"""
_LOGGING_SETTINGS = Path(__file__).with_name("logging.yaml")
_START_TIMEOUT_S = 180
_WAIT_S = 45


def switch_off_telemetry() -> None:
    """Must come before Prefect is imported."""
    for name, value in _QUIET.items():
        os.environ.setdefault(name, value)


def _server_answers() -> bool:
    from prefect import get_client

    with warnings.catch_warnings(action="ignore"):
        try:
            with get_client(sync_client=True) as client:
                return client.api_healthcheck() is None
        except Exception:  # whatever the cause, this server cannot be used
            return False


def wait_for_server(url: str) -> None:
    """`prefect server start` takes a while, and is often typed just before."""
    bypass_proxy_for_loopback()
    if _server_answers():
        return
    log.info("Waiting for Prefect's server at %s", url)
    deadline = time.monotonic() + _WAIT_S
    while not _server_answers():
        if time.monotonic() > deadline:
            raise InputError(
                f"No Prefect server answers at {url}. Run `prefect server start`, or set "
                "PREFECT_API_URL to the address of yours."
            )
        time.sleep(1)


@contextmanager
def any_server() -> Iterator[None]:
    switch_off_telemetry()
    bypass_proxy_for_loopback()
    _import_prefect()
    with _prefect_log_silenced(), _configured_or_temporary_server():
        yield


def _import_prefect() -> None:
    """Its own logging settings would close the caller's handlers, and take the root logger."""
    from prefect.logging.handlers import APILogHandler
    from prefect.settings import (
        PREFECT_LOGGING_EXTRA_LOGGERS,
        PREFECT_LOGGING_SETTINGS_PATH,
        temporary_settings,
    )

    if PREFECT_LOGGING_SETTINGS_PATH.value().exists():  # the user's own choice
        return
    with temporary_settings({PREFECT_LOGGING_SETTINGS_PATH: _LOGGING_SETTINGS}):
        from prefect import get_client  # noqa: F401  (Prefect sets up logging at its first use)
    for name in ("prefect.flow_runs", "prefect.task_runs", *PREFECT_LOGGING_EXTRA_LOGGERS.value()):
        logger = logging.getLogger(name)
        if not any(isinstance(handler, APILogHandler) for handler in logger.handlers):
            logger.addHandler(APILogHandler())


@contextmanager
def _prefect_log_silenced() -> Iterator[None]:
    """It would repeat each of our messages with a traceback. Prefect's UI still gets it."""
    logger, nowhere = logging.getLogger("prefect"), logging.NullHandler()
    propagate, logger.propagate = logger.propagate, False
    logger.addHandler(nowhere)
    try:
        yield
    finally:
        logger.removeHandler(nowhere)
        logger.propagate = propagate


@contextmanager
def _configured_or_temporary_server() -> Iterator[None]:
    from prefect.settings import PREFECT_API_URL, temporary_settings

    if configured := PREFECT_API_URL.value():
        if _server_answers():
            yield
            return
        log.warning("Prefect's server at %s does not answer; using a temporary one.", configured)

    log.info("Starting a temporary Prefect server")
    with tempfile.TemporaryDirectory(prefix="rollmill-") as scratch:
        server = LocalServer(
            "Prefect's temporary server",
            lambda port: [sys.executable, "-P", "-c", _SERVE, HOST, str(port)],
            log=Path(scratch, "prefect.log"),
            env={},
        )
        try:
            server.wait_until_ready("/api/health", _START_TIMEOUT_S)
            with temporary_settings({PREFECT_API_URL: f"{server.url}/api"}):
                try:
                    yield
                finally:
                    _deliver_logs_and_events()
        finally:
            server.stop()


def _deliver_logs_and_events() -> None:
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    # In a thread whose event loop runs, as a notebook's does, these would only return coroutines.
    with ThreadPoolExecutor() as threads:
        for worker in (APILogWorker, EventsWorker):
            threads.submit(worker.drain_all, timeout=3)
