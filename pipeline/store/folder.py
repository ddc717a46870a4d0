"""Where things lie in a run folder. Nothing stored refers to the folder's own path."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollmill.pipeline.errors import InputError, as_input_error
from rollmill.pipeline.paths import expanded
from rollmill.pipeline.store.manifest import (
    DESCRIPTION,
    MANIFEST,
    DamagedRunError,
    refuse_damaged,
    refuse_half_replaced,
)
from rollmill.schemas import FORMAT_VERSION

RESTORING = "restoring_from"
"""A key of run.json, for as long as the folder is being filled from its mirror."""


def refuse_folder_of_runs(path: Path) -> None:
    """Such as `runs`, or a chain's folder."""
    for depth in ("*", "*/*"):
        if found := sorted(own.parent for own in expanded(path).glob(f"{depth}/{DESCRIPTION}")):
            names = ", ".join(str(path / own.relative_to(expanded(path))) for own in found[:10])
            more = ", …" * (len(found) > 10)
            raise InputError(f"{path} is not a run folder, but holds runs. Name one: {names}{more}")


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def existing(cls, path: str | Path) -> "RunFolder":
        folder = cls(expanded(path).absolute())
        if not folder.path.exists():
            raise InputError(f"There is no folder {path}.")
        if not folder.is_run():
            refuse_folder_of_runs(Path(path))
            raise InputError(f"{path} is not a run folder: it has no run.json.")
        refuse_half_restored(folder.description(), folder.path)
        refuse_half_replaced(folder.path)
        refuse_damaged(folder.path)
        return folder

    @property
    def description_file(self) -> Path:
        return self.path / DESCRIPTION

    @property
    def manifest_file(self) -> Path:
        return self.path / MANIFEST

    @property
    def journal(self) -> Path:
        return self.path / "journal"

    @property
    def policies(self) -> Path:
        return self.path / "policies"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def batches(self) -> Path:
        return self.path / "batches"

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    @property
    def imports(self) -> Path:
        """A run for each file that `train` was given."""
        return self.path / "imports"

    def is_run(self) -> bool:
        return self.description_file.is_file()

    def description(self) -> dict[str, Any]:
        """The content of run.json."""
        with as_input_error(f"Cannot read {self.description_file}"):
            text = self.description_file.read_bytes()
        return parse_description(text, self.path)

    def policy(self, version: int) -> Path:
        return self.policies / f"{version:04d}"

    def part(self, table: str, round_number: int | None, segment: int) -> Path:
        """The Parquet file that one journal segment's rows are sealed into."""
        parent = self.path / table
        if round_number is not None:
            parent /= f"round-{round_number:04d}"
        return parent / f"part-{segment:06d}.parquet"

    def parts(self, table: str, round_number: int | None = None) -> list[Path]:
        if table != "rollouts":
            return sorted(self.path.glob(f"{table}/*.parquet"))
        rounds = "*" if round_number is None else f"round-{round_number:04d}"
        return sorted(self.path.glob(f"rollouts/{rounds}/*.parquet"))


def parse_description(text: bytes, run: Path | str) -> dict[str, Any]:
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise DamagedRunError(run, DESCRIPTION, f"is damaged ({error})") from error
    version = content.get("format_version") if isinstance(content, dict) else None
    if not isinstance(version, int):
        raise DamagedRunError(run, DESCRIPTION, "was not written by rollmill")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{run}/{DESCRIPTION} has format {version}, and this rollmill reads formats up to "
            f"{FORMAT_VERSION}. Upgrade rollmill to open it."
        )
    if not (isinstance(content.get("recipe"), dict) and "run_id" in content):
        raise DamagedRunError(run, DESCRIPTION, "is damaged: it lacks its recipe or its run's id")
    return dict(content)


def refuse_half_restored(description: dict[str, Any], run: Path | str) -> None:
    if RESTORING in description:
        raise InputError(
            f"{run} is only partly restored from {description[RESTORING]}. Repeat the command "
            "that began it."
        )
