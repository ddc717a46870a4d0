"""A chain's folder: a run folder and a recipe for each step, and chain.json."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import yaml

from rollmill.pipeline.durable import publish, read_json, write_json
from rollmill.pipeline.engines.batch.ledger import Ledger
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.recipe.chain import ChainStep
from rollmill.pipeline.recipe.files import Tree
from rollmill.pipeline.rollouts.budget import Usage, spent_so_far
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.lineage import CHAIN_FILE
from rollmill.pipeline.store.lock import LOCK_FILE, exclusive
from rollmill.pipeline.store.views import connect

_LEFT_BY_A_FAILED_START = {LOCK_FILE, f".{CHAIN_FILE}.draft", "lost+found", ".DS_Store"}


@dataclass(frozen=True)
class ChainFolder:
    path: Path

    def is_chain(self) -> bool:
        return (self.path / CHAIN_FILE).is_file()

    def state(self) -> Tree:
        """The flags that were given so far, and the files that are the chain's to replace."""
        if self.is_chain():
            return read_json(self.path / CHAIN_FILE)
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"--out {self.path} is a file, and a chain is a folder.")
        if others := {own.name for own in self.path.glob("*")} - _LEFT_BY_A_FAILED_START:
            raise InputError(
                f"--out {self.path} holds files that are not a chain, such as {min(others)}. "
                "Choose a new or empty folder."
            )
        return {"small": False, "flags": {}, "exports": []}

    def save(self, state: Tree) -> None:
        write_json(self.path / CHAIN_FILE, state)

    @contextmanager
    def locked(self) -> Iterator[None]:
        with exclusive(self.path):
            yield

    def run(self, name: str) -> RunFolder:
        return RunFolder(self.path / name)

    def spent(self) -> dict[str, Usage]:
        """By folder. Steps that have left the file, or were renamed, count too."""
        spent = {}
        for file in sorted(self.path.glob("[!.]*/run.json")):
            description = (run := RunFolder(file.parent)).description()
            if description["command"] == "generate":
                with connect(run) as database:
                    spent[run.path.name] = spent_so_far(run, description["run_id"], database)
        return spent

    def committed(self, *, without: str) -> Usage:
        """What the other steps have spent, and the most that their batches under way can cost."""
        total = Usage()
        for name, spent in self.spent().items():
            if name != without:
                with closing(Ledger(self.run(name).batches)) as ledger:
                    under_way = [own for own in ledger.batches.values() if own.is_open]
                total.tokens += spent.tokens + sum(own.tokens for own in under_way)
                total.dollars += spent.dollars + sum(own.dollars for own in under_way)
                total.hours += spent.hours
        return total


def write_recipe(step: ChainStep, folder: Path) -> Path:
    file, draft = folder / f"{step.name}.yaml", folder / f".{step.name}.yaml.draft"
    try:
        content = yaml.safe_dump(step.settings, sort_keys=False, allow_unicode=True)
    except yaml.representer.RepresenterError as error:
        raise InputError(
            f"A recipe holds only text, numbers, lists and maps, not {error.args[-1]!r:.80}. "
            "Name code as FILE.py:NAME."
        ) from None
    draft.write_text(content, encoding="utf-8")
    publish(draft, file)
    return file
