"""A dry run's destination: a folder that gets the files that the Hub would."""

from contextlib import suppress
from pathlib import Path

from rollmill.pipeline.datasets.publish.manifest import (
    MANIFEST,
    names_in,
    published_names,
    stale_names,
)
from rollmill.pipeline.durable import publish, write_json
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.paths import expanded

# Without these, no reader takes the folder for a dataset or a model.
_ENTRANCES = ("README.md", "run.json", "config.json", "adapter_config.json")


class LocalFolder:
    def __init__(self, path: Path, source: Path) -> None:
        self.path = expanded(path).resolve()
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"--dry-run {path} is a file, and a folder is needed.")
        if self.path.is_relative_to(source.resolve()):
            raise InputError(f"--dry-run {path} is inside what is published. Choose a new folder.")
        if self.path.is_dir() and any(self.path.iterdir()) and not self._ours():
            raise InputError(
                f"--dry-run {path} holds files that `rollmill publish` did not write. "
                "Choose a new or empty folder."
            )

    def receive(self, draft: Path) -> list[str]:
        """Returns the stale files that it deleted."""
        if not self.path.exists():
            publish(draft, self.path)
            return []
        new, ours = names_in(draft), self._ours()
        stale = stale_names(str(self.path), names_in(self.path), ours, new)
        # Old and new are all listed first, so that a repeat after a crash knows them as its own.
        listed: dict[str, object] = {name: {} for name in sorted({*ours, *new})}
        write_json(self.path / MANIFEST, {"files": {}, "published": listed})
        for name in sorted(ours.intersection(names_in(self.path)) - {MANIFEST}, key=_is_inner):
            (self.path / name).unlink()
            for folder in Path(name).parents[:-1]:
                with suppress(OSError):
                    (self.path / folder).rmdir()
        for name in sorted(new, key=lambda name: (name == MANIFEST, not _is_inner(name))):
            publish(draft / name, self.path / name)
        return stale

    def _ours(self) -> set[str]:
        file = self.path / MANIFEST
        return published_names(file.read_bytes()) if file.is_file() else set()


def _is_inner(name: str) -> bool:
    return name not in _ENTRANCES
