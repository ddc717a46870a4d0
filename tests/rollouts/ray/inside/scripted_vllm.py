"""Stands in for vLLM's Python. It answers with its GPU, and the weights that it was given."""

import hashlib
import os
import sys
import time
from pathlib import Path
from types import SimpleNamespace

from tokenizers import Tokenizer

from support.scripted_server import ScriptedServer


def argument(name):
    return sys.argv[sys.argv.index(name) + 1]


class Server(ScriptedServer):
    def _token_choice(self, body, rng):
        adapter = self.adapters.get(body["model"])
        weights = Path(adapter, "adapter_model.safetensors").read_bytes() if adapter else b""
        text = f"gpu{os.environ['CUDA_VISIBLE_DEVICES']} {hashlib.sha256(weights).hexdigest()[:8]}"
        self.reply = lambda prompt, rng: f"{rng.randrange(2)} {text}"
        return super()._token_choice(body, rng)

    async def _start(self):
        self.tokenizer = SimpleNamespace(decode=core.decode, encode=lambda t: core.encode(t).ids)
        await super()._start()


core = Tokenizer.from_file(f"{argument('--model')}/tokenizer.json")
Server(argument("--model"), unix_socket=argument("--uds"))
time.sleep(1200)
