"""Datasets on the Hugging Face Hub, and folders laid out like them, streamed by `datasets`."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any

from yaml import YAMLError

from rollmill.pipeline import limits
from rollmill.pipeline.errors import InputError, as_input_error
from rollmill.pipeline.inputs.cell_types import type_text
from rollmill.pipeline.inputs.dataset_splits import Purpose, dataset_splits
from rollmill.pipeline.inputs.locations import DatasetFolder, HubDataset
from rollmill.pipeline.inputs.records import RawRow, UnreadableRow, as_raw_row, text_size
from rollmill.pipeline.inputs.source import Source

_TIMEOUT_S = 30


def resolve_commit(dataset: HubDataset, source: Source) -> str:
    from huggingface_hub import HfApi
    from huggingface_hub.errors import RepositoryNotFoundError, RevisionNotFoundError

    with _naming_failures(source):
        try:
            info = HfApi().dataset_info(dataset.name, revision=source.revision, timeout=_TIMEOUT_S)
        except RevisionNotFoundError as error:
            raise InputError(f"{source.path} has no revision {source.revision!r}.") from error
        except RepositoryNotFoundError as error:
            raise InputError(
                f"{source.path} is neither a local path nor a Hub dataset that you can read. "
                "For a private or gated dataset, set HF_TOKEN."
            ) from error
    return str(info.sha)


def read_dataset(
    location: HubDataset | DatasetFolder, source: Source, purpose: Purpose
) -> Iterator[RawRow | UnreadableRow]:
    if source.sheet is not None:
        raise InputError(f"`sheet` is for workbooks; {source.path} is read as a dataset.")
    if isinstance(location, HubDataset):
        path, commit = location.name, resolve_commit(location, source)
    else:
        # Absolute, or a folder called `json` would be taken for the loader of that name.
        path, commit = str(location.path.absolute()), None
    with _naming_failures(source):
        for split, rows in _open_splits(path, commit, source, purpose):
            types = _stated_types(rows.features or {})
            for number, row in enumerate(rows, 1):
                record = as_raw_row(row, f"{source.path}, split {split}, row {number}", types)
                if isinstance(record, RawRow) and text_size(record.fields) > limits.ROW_CHARS:
                    record = UnreadableRow(limits.row_too_large(), record.where)
                yield record


def _stated_types(features: Any) -> dict[str, str]:
    """But for those that `datasets` decodes into something else, such as images."""
    import datasets

    def is_plain(feature: Any) -> bool:
        if isinstance(feature, dict):
            return all(map(is_plain, feature.values()))
        if isinstance(feature, datasets.List | datasets.LargeList):
            return is_plain(feature.feature)
        return isinstance(feature, datasets.Value | datasets.ClassLabel)

    plain = datasets.Features({name: own for name, own in features.items() if is_plain(own)})
    return {own.name: type_text(own.type) for own in plain.arrow_schema}


def has_card_with_splits(folder: Path) -> bool:
    """Then the card says which files are test rows, whatever their names."""
    if not (card := folder / "README.md").is_file():
        return False
    from huggingface_hub import metadata_load

    try:
        return bool((metadata_load(card) or {}).get("configs"))
    except (ValueError, YAMLError):  # someone's notes
        return False


def _open_splits(
    path: str, commit: str | None, source: Source, purpose: Purpose
) -> Iterator[tuple[str, Any]]:
    import datasets

    options = {"encoding": source.encoding} if source.encoding else {}
    load = partial(datasets.load_dataset_builder, path, source.config, revision=commit, **options)
    builder = load()
    splits = builder.as_streaming_dataset()
    for split in dataset_splits([str(name) for name in splits], source, purpose):
        if builder.name != "csv" or builder.info.features is not None:
            yield split, splits[split]
            continue
        # Left to guess types, `datasets` turns 007 into 7 and the word "None" into null.
        columns: dict[str, Any] = next(iter(splits[split]), {})
        as_text = datasets.Features({name: datasets.Value("string") for name in columns})
        yield split, load(features=as_text, keep_default_na=False).as_streaming_dataset(split)


def _naming_failures(source: Source) -> AbstractContextManager[None]:
    return as_input_error(f"{source.path} cannot be read as a dataset")
