"""`server.args`, in the spellings that vLLM takes."""

import pytest

from rollmill.pipeline.errors import InputError
from rollmill.pipeline.recipe.server_args import ServerArgs
from rollmill.pipeline.store.run_settings import Invocation, resolve


@pytest.mark.parametrize(
    "words",
    [
        "--tensor-parallel-size 4",
        "--tensor-parallel-size=4",
        "--tensor_parallel_size 4",
        "--tensor-parallel 4",
        "-tp 4",
        "-tp=4",
        "-tp 8 --enforce-eager --tensor-parallel-size 4",
        "-tp 2 -pp 2",
        "--data-parallel-size 2 --data-parallel-size-local 2 -tp 2",
    ],
)
def test_parallelism_is_understood(words):
    assert ServerArgs(words.split()).gpu_count() == 4


def test_the_users_value_wins_and_the_rest_stays():
    ours = "--max-model-len 8192 --enable-sleep-mode --seed -1 -cc.mode 0"
    given = "--max_model_len=16K --no-enable-sleep-mode -cc.backend eager"
    words = ServerArgs(given.split()).added_to(ours.split())
    assert words == f"--seed -1 -cc.mode 0 {given}".split()
    assert ServerArgs(words).context() == 16384


@pytest.mark.parametrize(
    "words",
    [
        ["--host", "127.0.0.1"],
        ["--port=8000"],
        ["--ud", "socket"],
        ["--model", "other"],
        ["--logprobs_mode", "raw_logits"],
        ["--generation-config", "auto"],
        ["--override-generation-config.max_new_tokens", "5"],
        ["--load-format", "dummy"],
        ["--config", "vllm.yaml"],
        ["--max-model-len 4096"],
        ["4096"],
    ],
)
def test_what_would_open_the_server_or_falsify_the_rows_is_refused(words):
    with pytest.raises(InputError, match=r"server\.args"):
        ServerArgs(words).refuse_unsafe()


def test_flags_that_only_look_like_those_are_taken():
    words = "--model-impl vllm --config-format hf --watermark 0.1 --generation-config=vllm"
    args = ServerArgs(words.split())
    args.refuse_unsafe()
    assert len(args.names) == 4


def test_they_add_to_the_recipes_and_a_resume_can_take_them_back(tmp_path):
    def start(given, stored=None, recipe="letter-counting"):
        fields = {} if given is None else {"policy.server.args": given}
        full, made = resolve(Invocation("generate", recipe, fields=fields), stored)
        flags = {"small": False, "fields": full.fields}
        description = {"command": "generate", "recipe_name": recipe, "flags": flags}
        rest = {"recipe": made.model_dump(mode="json"), "parents": [], "adapter_hash": None}
        return " ".join(made.policy.server.args), description | rest

    args, stored = start(["--mistyped"])
    assert args == start(None, stored)[0] == "--max-model-len 16384 --mistyped"
    assert start(["-tp", 2], stored)[0] == "--max-model-len 16384 -tp 2"
    assert start(["--max-model-len=4k"])[0] == "--max-model-len=4k"
    assert start([])[0] == ""
    (own := tmp_path / "own.yaml").write_text("extends: math\npolicy: {server: {args: [-tp, 2]}}")
    assert start(["-ep"], recipe=str(own))[0] == "--max-model-len 12288 -tp 2 -ep"


def test_a_refused_argument_leaves_no_run_behind(cli, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("ROLLMILL_VLLM_PYTHON", "sh")
    flags = ["--model", tiny_model(), "--set", "policy.server.args=[--port, 8000]", "--out", "run"]
    assert "--port 8000" in cli("generate", "letter-counting", *flags, code=2).message
    assert not (tmp_path / "run/run.json").exists()
