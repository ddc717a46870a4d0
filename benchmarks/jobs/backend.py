"""Points Curator at the scripted server, with rollmill's default concurrency and no rate limit."""

import logging
import os

from bespokelabs import curator  # noqa: F401

logging.getLogger("curator").setLevel(logging.WARNING)  # else it logs a line a request
SERVER = {
    "backend": "openai",
    "backend_params": {
        "base_url": os.environ["OPENAI_BASE_URL"],
        "max_concurrent_requests": 64,
        "max_requests_per_minute": 10**9,
        "max_tokens_per_minute": 10**13,
    },
}
