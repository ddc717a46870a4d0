"""Where rows come from, as a recipe states it."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field, model_validator


class Source(BaseModel):
    """A file, folder, glob or Hub dataset. A plain string stands for its `path`."""

    # YAML reads `sheet: 2024` as a number.
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    path: str = Field(min_length=1)
    """A file, folder or glob; or a Hub dataset, as `hf://datasets/OWNER/NAME` or `OWNER/NAME`."""
    config: str | None = None
    """The configuration of a dataset."""
    split: str | None = None
    """The split of a dataset, or the key of the array in a JSON object that holds several."""
    revision: str | None = None
    """The branch, tag or commit of a Hub dataset."""
    sheet: str | None = None
    """The sheet of a workbook."""
    columns: dict[str, str] = {}
    """Our name for a column -> the file's name for it."""
    skip_bad_rows: bool = False
    """Leave out rows that cannot be used, instead of stopping at the first."""

    @model_validator(mode="before")
    @classmethod
    def _accept_plain_path(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str) else value
