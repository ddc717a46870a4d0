"""Reads YAML within the limits of a recipe, which count an alias as all that it stands for."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import yaml

from rollmill.pipeline import limits


class BeyondLimitError(Exception):
    def __init__(self, cause: str, line: int) -> None:
        super().__init__(cause)
        self.line = line


class _Size(NamedTuple):
    values: int
    characters: int
    levels: int


def too_deep() -> str:
    return f"it is nested too deeply: the limit is {limits.RECIPE_NESTING} levels"


class BoundedLoader(yaml.SafeLoader):
    """Stops at the first value that passes a limit, before any alias is expanded."""

    def __init__(self, stream: str | bytes) -> None:
        super().__init__(stream)
        self._values = self._characters = self._depth = 0
        self._sizes: dict[yaml.Node, _Size] = {}

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        event = self.peek_event()  # type: ignore[no-untyped-call]
        line = event.start_mark.line + 1
        if isinstance(event, yaml.AliasEvent):
            node = super().compose_node(parent, index)
            if node not in self._sizes:
                raise BeyondLimitError(f"the alias *{event.anchor} holds itself", line)
            self._count(self._sizes[node], line)
            return node
        values, characters = self._values, self._characters
        opens = isinstance(event, yaml.CollectionStartEvent)
        self._count(_Size(1, 0 if opens else len(event.value), opens), line)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        levels = opens + max((self._sizes[part].levels for part in _parts(node)), default=0)
        self._sizes[node] = _Size(self._values - values, self._characters - characters, levels)
        return node

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError, TypeError, OverflowError) as error:
            # As PyYAML does for `!!bool maybe`, or the date 2024-13-01.
            problem = f"a value cannot be read as {node.tag.rpartition(':')[2]}"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from error

    def _count(self, size: _Size, line: int) -> None:
        self._values += size.values
        self._characters += size.characters
        if self._depth + size.levels > limits.RECIPE_NESTING:
            raise BeyondLimitError(too_deep(), line)
        for count, limit, unit in (
            (self._values, limits.RECIPE_VALUES, "keys and values"),
            (self._characters, limits.RECIPE_BYTES, "characters"),
        ):
            if count > limit:
                cause = f"with any aliases written out, it passes the limit of {limit:,} {unit}"
                raise BeyondLimitError(cause, line)


class StrictLoader(BoundedLoader):
    """Refuses a repeated key, where PyYAML would silently keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"the key '{key.value}' appears twice", problem_mark=key.start_mark
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def _parts(node: yaml.Node) -> list[yaml.Node]:
    if isinstance(node, yaml.MappingNode):
        return [part for pair in node.value for part in pair]
    return list(node.value) if isinstance(node, yaml.SequenceNode) else []
