"""Joins a Ray cluster as its driver."""

import logging
import os
import socket
from urllib.parse import urlsplit

import ray

from rollmill.pipeline.errors import InputError

_PROBE_TIMEOUT_S = 5


def connect(address: str) -> None:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    os.environ.setdefault("RAY_DISABLE_FAILURE_SIGNAL_HANDLER", "1")  # SIGTERM is no crash
    try:
        if address != "auto":  # Ray itself would try for many minutes
            head = urlsplit(f"//{address}")
            socket.create_connection((head.hostname, head.port or 0), _PROBE_TIMEOUT_S).close()
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (OSError, RuntimeError, ValueError) as error:
        raise InputError(
            f"Cannot join the Ray cluster at {address}: {' '.join(str(error).split()).rstrip('.')}"
            ". This machine must be one of its nodes (`ray start`). --ray off goes on without."
        ) from error
