"""What a table's columns are called, in the file and in a condition, where names may clash."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from rollmill.pipeline.inputs.column_names import column_key

Address = tuple[str, str]
"""Where a cell is: under `columns`, `fields`, `run` or `rollouts`, and its key there."""


class ColumnNames:
    def __init__(
        self, shown: Sequence[Address], users_prefix: str | None, explode: str | None
    ) -> None:
        """`shown` begins with the user's columns. Without a prefix for those, ours give way."""
        self._prefix, self._explode = users_prefix, explode
        self.renamed: dict[str, str] = {}
        """The new name of each column that gave way to another."""
        names = self._distinct(shown)
        self.in_file = {names[address]: address for address in shown}

    def in_condition(self, known: Collection[Address]) -> dict[tuple[str, ...], Address]:
        """The plain names, and the full ones split at their dot."""
        names: dict[tuple[str, ...], Address] = {(n,): own for n, own in self.in_file.items()}
        for address in known:
            names.setdefault((address[1],), address)
            names.setdefault((address[0], self._plain(address)), address)
        return names

    def ambiguous(self, rivals: Iterable[Address]) -> dict[str, list[str]]:
        """The full names for each plain one that several of `rivals` have."""
        meanings = defaultdict(list)
        for address in () if self._prefix else rivals:
            name = self._plain(address)
            meanings[name.lower()].append(f"{address[0]}.{name}")
        return {name: own for name, own in meanings.items() if len(set(own)) > 1}

    def _distinct(self, shown: Sequence[Address]) -> dict[Address, str]:
        """They differ by more than case, `_` and spaces, as readers and SQL ignore those."""
        users = [own for own in shown if own[0] == "columns"]
        ours = sorted(shown[len(users) :], key=lambda own: own != ("run", "completion"))
        names = {} if self._prefix else {own: own[1] for own in users}
        taken = set(map(column_key, names.values()))
        for address in ours + users * bool(self._prefix):
            name = wanted = self._plain(address)
            is_users, number = address[0] == "columns", 1
            while column_key(name) in taken or name in names.values():
                number += 1
                name = f"{self._prefix}{name}" if is_users else f"{wanted}_{number}"
            if name != wanted:
                self.renamed[wanted] = name
            names[address] = name
            if not is_users or name != wanted:
                taken.add(column_key(name))
        return names

    def _plain(self, address: Address) -> str:
        place, key = address
        return key.removeprefix(f"{self._explode}.") if place == "fields" else key
