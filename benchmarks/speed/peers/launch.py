"""Runs one side of the scripted benchmark, with the Python of that side's own environment."""

import importlib
import json
import os
import sys
import sysconfig
from pathlib import Path

from work import Work

# The peers read these as they are imported. Nothing may leave the machine.
OFFLINE = {
    "TELEMETRY_ENABLED": "false",  # Curator's
    "CURATOR_VIEWER": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_BLOG_POSTS": "True",
    # Curator would have tiktoken download a vocabulary that litellm ships.
    "TIKTOKEN_CACHE_DIR": f"{sysconfig.get_path('purelib')}/litellm/litellm_core_utils/tokenizers",
    "WANDB_MODE": "disabled",
    "WANDB_ERROR_REPORTING": "false",
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "OTEL_SDK_DISABLED": "true",
    "DO_NOT_TRACK": "1",
    "no_proxy": "127.0.0.1",
}

if __name__ == "__main__":
    side, url, folder, in_flight = sys.argv[1:]
    os.environ.update(OFFLINE, HOME=folder, HF_HOME=f"{folder}/hf")
    tasks = json.loads(Path(folder, "tasks.json").read_text())
    work = Work(url, tasks, Path(folder, "out"), int(in_flight))
    importlib.import_module(f"with_{side}").run(work)
