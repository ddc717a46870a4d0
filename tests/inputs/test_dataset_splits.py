import json

import pytest

from rollmill.pipeline.errors import InputError

LAYOUTS = [
    ("train.jsonl", "validation.jsonl", "test.jsonl"),
    ("data/train-00000-of-00001.jsonl", "data/dev-00000-of-00001.jsonl", "data/test-0.jsonl"),
    ("train/test_cases.jsonl", "val/0.jsonl", "test/0.jsonl"),
    ("contest latest.jsonl", "sums_valid.jsonl", "SumsTestSet.jsonl"),
]
SPLITS = ("train", "validation", "test")


@pytest.fixture
def prompts(fields):
    return lambda path, **options: sorted(row["prompt"] for row in fields(path, **options))


@pytest.fixture
def folder(write, tmp_path):
    def folder(names, held=SPLITS):
        for name, prompt in zip(names, held, strict=True):
            write(f"test/sums/{name}", json.dumps({"prompt": prompt}))
        return tmp_path / "test" / "sums"  # a folder above the source says nothing

    return folder


@pytest.mark.parametrize("names", LAYOUTS)
@pytest.mark.parametrize("pattern", ["", "**/*.jsonl"])
def test_training_gets_no_held_out_file(names, pattern, folder, prompts):
    path = folder(names) / pattern
    assert prompts(path, purpose="train") == ["train"]
    assert prompts(path, purpose="train", split="all") == sorted(SPLITS)
    with pytest.raises(InputError, match=r"several splits\. Set `split` to one of: test, .*all"):
        prompts(path)


@pytest.mark.parametrize("names", LAYOUTS[:3])
def test_evaluation_gets_the_test_files_and_decontamination_all_held_out(names, folder, prompts):
    path = folder(names)
    assert prompts(path, purpose="evaluate") == ["test"]
    assert prompts(path, purpose="decontaminate") == ["test", "validation"]
    assert prompts(path / "**/*.jsonl", purpose="train", split="validation") == ["validation"]
    (path / names[2]).unlink()
    assert prompts(path, purpose="evaluate") == ["validation"]
    (path / names[1]).unlink()
    assert prompts(path, purpose="evaluate") == prompts(path, purpose="decontaminate") == ["train"]


def test_a_folder_of_benchmarks_loses_none(folder, prompts):
    path = folder(["aime.jsonl", "gsm8k_test.jsonl"], ["aime", "gsm8k"])
    assert prompts(path, purpose="decontaminate") == ["aime", "gsm8k"]
    with pytest.raises(InputError, match="several splits"):
        prompts(path, purpose="evaluate")


def test_test_rows_are_trained_on_only_when_named(folder, prompts):
    path = folder(["test-0.jsonl"], ["test"])
    for source in (path, path / "*.jsonl"):
        with pytest.raises(InputError, match=r"only held-out rows.*`split` to one of: test, all"):
            prompts(source, purpose="train")
    assert prompts(path / "test-0.jsonl", purpose="train") == ["test"]
    assert prompts(path / "test-*", purpose="train") == ["test"]


def test_a_split_of_a_folder_may_be_a_spreadsheets_file(write, prompts):
    write("sums/train.csv", "prompt;answer\na;1\n")
    path = write("sums/test.csv", "prompt;answer\ncafé;1\n".encode("utf-16")).parent
    assert prompts(path, split="test") == ["café"]


def test_a_column_may_name_the_split(write, prompts):
    path = write("t.csv", "prompt,Split\nb,test\na,train\nc,dev\n")
    assert prompts(path, purpose="train") == ["a"]
    assert prompts(path, purpose="evaluate") == prompts(path, split="test") == ["b"]
    assert prompts(path, purpose="decontaminate") == ["b", "c"]
    assert prompts(path, split="all") == ["a", "b", "c"]
    with pytest.raises(InputError, match=r"no split 'tset'.*test, train, dev"):
        prompts(path, split="tset")
    assert prompts(write("u.csv", "prompt,split\na,test\n"), purpose="train") == ["a"]
    assert prompts(write("v.csv", "prompt,split\na,easy\nb,hard\n")) == ["a", "b"]


def test_a_card_says_which_files_are_held_out(folder, prompts, tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    path = folder([f"{number}.jsonl" for number in range(3)])

    def card(*splits):
        files = [{"split": split, "path": f"{SPLITS.index(split)}.jsonl"} for split in splits]
        configs = json.dumps([{"config_name": "default", "data_files": files}])
        (path / "README.md").write_text(f"---\nconfigs: {configs}\n---\n")

    card(*SPLITS)
    assert prompts(path, purpose="train") == ["train"]
    assert prompts(path, purpose="evaluate") == ["test"]
    assert prompts(path, purpose="decontaminate") == ["test", "validation"]
    card("test")
    with pytest.raises(InputError, match="only held-out rows"):
        prompts(path, purpose="train")
    assert prompts(path, purpose="train", split="test") == ["test"]
