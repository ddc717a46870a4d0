"""Where things lie in a run folder. Nothing stored refers to the folder's own path."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollmill.pipeline.errors import InputError
from rollmill.pipeline.store.durable import read_json
from rollmill.schemas import FORMAT_VERSION


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def existing(cls, path: str | Path) -> "RunFolder":
        folder = cls(Path(path).expanduser().absolute())
        if not folder.path.exists():
            raise InputError(f"There is no folder {path}.")
        if not folder.is_run():
            raise InputError(f"{path} is not a run folder: it has no run.json.")
        folder.description()
        return folder

    @property
    def description_file(self) -> Path:
        return self.path / "run.json"

    @property
    def manifest_file(self) -> Path:
        return self.path / "manifest.json"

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
    def logs(self) -> Path:
        return self.path / "logs"

    def is_run(self) -> bool:
        return self.description_file.is_file()

    def description(self) -> dict[str, Any]:
        """The content of run.json."""
        return checked_description(read_json(self.description_file), self.description_file)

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


def checked_description(content: dict[str, Any], file: Path | str) -> dict[str, Any]:
    version = content.get("format_version")
    if not isinstance(version, int):
        raise InputError(f"{file} was not written by rollmill.")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{file} has format {version}, and this rollmill reads formats up to "
            f"{FORMAT_VERSION}. Upgrade rollmill to open it."
        )
    if not (isinstance(content.get("recipe"), dict) and "run_id" in content):
        raise InputError(f"{file} is damaged: it lacks its recipe or its run's id.")
    return content
