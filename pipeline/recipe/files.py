"""Reads a recipe file, and the recipes that it extends, into one tree of plain values."""

import contextlib
import copy
import difflib
import functools
import io
import re
from collections.abc import Callable, Collection, Hashable, Mapping
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from rollmill.pipeline import limits
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.inputs.text_files import detect_encoding
from rollmill.pipeline.paths import expanded, split_best
from rollmill.pipeline.recipe.server_args import ServerArgs

Tree = dict[str, Any]
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,18})(\.[0-9]+)?([eE][-+]?[0-9]+)?")
# Fields that may name a file: in a recipe, one that lies beside the recipe is found there.
PATH_FIELDS = (
    "policy.model",
    "policy.adapter",
    "evaluation.file",
    "evaluation.file.path",
    "evaluation.against",
    "judge.model",
    "rewriter.model",
    "simulated_user.model",
    "teacher.model",
    "teacher.policy",
    "env.tasks",
    "env.tasks.path",
    "labels",
    "labels.path",
)
SOURCE_FIELDS = ("env.tasks", "evaluation.file", "labels")
TEXT_FIELDS = ("env.template", "env.system", "env.fallback")
_TEXT_FILE = re.compile(r"[^{}\n]+\.(txt|md)", re.IGNORECASE)
CODE_FIELDS = ("env.name", "env.rewards", "env.shaping", "env.tools", "env.schema")


def built_in_recipes() -> dict[str, Path]:
    folder = Path(str(resources.files("rollmill"))) / "flows" / "recipes"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def read_built_in(name: str) -> Tree:
    return _read_file(built_in_recipes()[name], (), read_built_in)


def read_with_small(name: str, *, built_in: Callable[[str], Tree]) -> Tree:
    """With `small` still a section. `built_in` gives the built-in recipe of a name."""
    return _read_with_parents(name, Path(), (), built_in)


def read_recipe(
    name: str,
    *,
    small: bool,
    own_only: Collection[str] = (),
    built_in: Callable[[str], Tree] = read_built_in,
) -> Tree:
    """The keys in `own_only` are taken from the user's files, and from no built-in recipe."""

    def inherited(parent: str) -> Tree:
        tree = copy.deepcopy(built_in(parent))
        for key in own_only:
            tree.pop(key, None)
            tree.get("small", {}).pop(key, None)
        return tree

    tree = read_with_small(name, built_in=inherited)
    overlay = tree.pop("small", None)
    if not small:
        return tree
    if not isinstance(overlay, dict):
        raise InputError(f"--small needs a `small:` section in the recipe, and {name} has none.")
    return merged(tree, overlay)


def parse_value(text: str) -> Any:
    """The value of `--set`. Plain YAML would also take `no`, `007` and `Answer: ` for no text."""
    if len(text) > limits.RECIPE_BYTES:
        raise InputError(f"The value is longer than the limit, {limits.RECIPE_BYTES:,} characters.")
    if _NUMBER.fullmatch(text):
        return int(text) if text.lstrip("-").isdigit() else float(text)
    if text.startswith(("[", "{", "'", '"')) or text.lower() in ("null", "true", "false"):
        try:
            with contextlib.suppress(yaml.YAMLError, ValueError, OverflowError):
                return yaml.load(text, _BoundedLoader)
        except _BeyondLimitError as error:
            raise InputError(f"The value is refused, since {error}.") from None
    return text


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> Tree:
    result = dict(base)
    for key, value in changes.items():
        both_sections = isinstance(value, dict) and isinstance(result.get(key), dict)
        result[key] = merged(result[key], value) if both_sections else value
        if both_sections and key == "server":
            old, new = base[key].get("args"), value.get("args")
            if new and isinstance(old, list) and isinstance(new, list):  # [] leaves none
                result[key]["args"] = ServerArgs(new).added_to(old)
    return result


def with_fields(tree: Tree, fields: Mapping[str, Any]) -> Tree:
    """The tree with dotted fields, such as `filter.min_pass_rate`, set."""
    for dotted, value in fields.items():
        levels_left = limits.RECIPE_NESTING - dotted.count(".") - 1
        if levels_left < 0 or limits.is_deeper(value, levels_left):
            raise InputError(f"The setting {dotted:.60}: {_too_deep()}.")
        if f"{dotted}.path" in PATH_FIELDS and isinstance(lookup(tree, dotted), dict):
            value = {"path": value} if isinstance(value, str) else value  # its options stay
        *sections, _ = keys = dotted.split(".")
        for depth in range(1, len(sections) + 1):
            # `file: a.csv` is short for `file: {path: a.csv}`, and must survive `file.sheet=...`.
            parent = ".".join(sections[:depth])
            if f"{parent}.path" in PATH_FIELDS and isinstance(path := lookup(tree, parent), str):
                tree = with_fields(tree, {parent: {"path": path}})
        for key in reversed(keys):
            value = {key: value}
        tree = merged(tree, value)
    return tree


def lookup(tree: Any, dotted: str) -> Any:
    for key in dotted.split("."):
        tree = tree.get(key) if isinstance(tree, dict) else None
    return tree


def resolve_path(value: Any, folder: Path) -> Any:
    """The absolute path, if the value names a file, folder or glob in `folder`."""
    if not isinstance(value, str) or not value or "://" in value:
        return value
    is_glob = any(mark in value for mark in "*?[")
    try:
        name, best = split_best(folder / expanded(value))
        path = Path(name)
        found = path.exists() or (is_glob and any(Path("/").glob(str(path.absolute())[1:])))
    except (OSError, ValueError, RuntimeError):  # the last, for the home of nobody
        return value
    return f"{path.resolve()}{best}" if found else value


def resolve_code_paths(value: Any, folder: Path) -> Any:
    """The same for the files in `FILE.py:NAME`, alone or in a list of reward terms or tools."""
    if isinstance(value, list):
        return [resolve_code_paths(term, folder) for term in value]
    if isinstance(value, dict) and value.keys() & {"function", "rubric"}:
        resolvers = {
            "function": resolve_code_paths,
            "rubric": resolve_text,
            "fallback": resolve_text,
        }
        return value | {key: resolvers[key](value[key], folder) for key in resolvers.keys() & value}
    if isinstance(value, dict) and "command" in value:  # an MCP server
        return value | {"cwd": resolve_path(value.get("cwd") or ".", folder)}
    if isinstance(value, str) and (found := re.fullmatch(r"(.+\.(?:py|json))(:\w+)?", value)):
        return resolve_path(found[1], folder) + (found[2] or "")
    return value


def resolve_text(value: Any, folder: Path) -> Any:
    """The text of the file that the value names, so that the run stores it; else the value."""
    if not isinstance(value, str) or not _TEXT_FILE.fullmatch(value):
        return value
    path = Path(resolve_path(value, folder))
    if not path.is_absolute() and " " in value:  # a sentence that ends in a file's name
        return value
    try:
        with (folder / path).open("rb") as stream:
            content = stream.read(limits.RECIPE_BYTES + 1)
        if len(content) > limits.RECIPE_BYTES:
            raise ValueError(f"it is larger than the limit, {limits.RECIPE_BYTES:,} bytes")
        text = content.decode(detect_encoding(io.BytesIO(content)))
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read the prompt in {value}: {error}") from error
    if not (text := text.removeprefix("\ufeff").replace("\r\n", "\n").rstrip("\n")):
        raise InputError(f"The prompt in {value} is empty.")
    return text


def with_own_paths(tree: Tree, folder: Path) -> Tree:
    """With the files that it names found in `folder`, as those beside a recipe are."""
    for field in (*PATH_FIELDS, *(f"small.{field}" for field in PATH_FIELDS)):
        if isinstance(value := lookup(tree, field), str):
            tree = with_fields(tree, {field: resolve_path(value, folder)})
    if (sources := lookup(tree, "curate.overlap")) is not None:
        tree = with_fields(tree, {"curate.overlap": _resolve_source_paths(sources, folder)})
    if isinstance(tree.get("env"), str):
        tree = tree | {"env": {"name": tree["env"]}}
    for field in CODE_FIELDS:
        if (value := lookup(tree, field)) is not None:
            tree = with_fields(tree, {field: resolve_code_paths(value, folder)})
    for field in (*TEXT_FIELDS, *(f"small.{field}" for field in TEXT_FIELDS)):
        if isinstance(value := lookup(tree, field), str):
            tree = with_fields(tree, {field: resolve_text(value, folder)})
    return tree


def _resolve_source_paths(value: Any, folder: Path) -> Any:
    if isinstance(value, list):
        return [_resolve_source_paths(source, folder) for source in value]
    if isinstance(value, dict) and "path" in value:
        return value | {"path": resolve_path(value["path"], folder)}
    return resolve_path(value, folder)


def _read_with_parents(
    name: str, folder: Path, children: tuple[Path, ...], built_in: Callable[[str], Tree]
) -> Tree:
    if name in built_in_recipes():
        return built_in(name)
    return _read_file(_locate(name, folder), children, built_in)


def _read_file(path: Path, children: tuple[Path, ...], built_in: Callable[[str], Tree]) -> Tree:
    if path in children:
        raise InputError(f"The recipe {path} extends itself.")
    if len(children) > limits.RECIPE_PARENTS:
        raise InputError(
            f"The recipe {children[0]} extends too long a chain of recipes: "
            f"the limit is {limits.RECIPE_PARENTS}."
        )
    tree = with_own_paths(parse_file(path), path.parent)
    if (parent := tree.pop("extends", None)) is None:
        return tree
    inherited = _read_with_parents(str(parent), path.parent, (*children, path), built_in)
    if lookup(tree, "env.name") not in (None, lookup(inherited, "env.name")):
        # Another environment has other fields.
        inherited.pop("env", None)
        if isinstance(small := inherited.get("small"), dict):
            small.pop("env", None)
    return merged(inherited, tree)


def _locate(name: str, folder: Path) -> Path:
    built_in = built_in_recipes()
    with contextlib.suppress(OSError, RuntimeError):  # too long a name, or the home of nobody
        if (path := folder / expanded(name)).is_file():
            return path.resolve()
    nearest = difflib.get_close_matches(name, built_in, n=1)
    hint = f" Did you mean {nearest[0]}?" if nearest else ""
    raise InputError(
        f"There is no recipe file or built-in recipe '{name:.300}'.{hint} "
        f"Built in: {', '.join(built_in)}."
    )


def parse_file(path: Path) -> Tree:
    try:
        with path.open("rb") as stream:
            content = stream.read(limits.RECIPE_BYTES + 1)
        if len(content) > limits.RECIPE_BYTES:
            raise InputError(
                f"{path} is larger than the limit for a recipe, {limits.RECIPE_BYTES:,} bytes. "
                "A file of tasks goes after --tasks."
            )
        tree = copy.deepcopy(_load(content))
    except _BeyondLimitError as error:
        raise InputError(f"{path}, line {error.line}: {error}.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        cause = ", ".join(filter(None, [error.context, error.problem]))
        raise InputError(f"{path}{line}: this is not valid YAML: {cause}.") from error
    except (OSError, ValueError, OverflowError, yaml.YAMLError) as error:
        raise InputError(f"Cannot read the recipe {path}: {error}") from error
    if not isinstance(tree, dict) or not tree:
        raise InputError(f"{path} is not a recipe: it should hold `key: value` lines.")
    return tree


@functools.lru_cache(32)
def _load(content: bytes) -> object:
    """Cached, since a command reads its recipe several times before it opens the run."""
    return yaml.load(content.decode(detect_encoding(io.BytesIO(content))), _StrictLoader)


class _BeyondLimitError(Exception):
    def __init__(self, cause: str, line: int) -> None:
        super().__init__(cause)
        self.line = line


class _Size(NamedTuple):
    values: int
    characters: int
    levels: int


def _too_deep() -> str:
    return f"it is nested too deeply: the limit is {limits.RECIPE_NESTING} levels"


class _BoundedLoader(yaml.SafeLoader):
    """Stops at the first value that passes a limit. An alias counts as all that it stands for."""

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
                raise _BeyondLimitError(f"the alias *{event.anchor} holds itself", line)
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
            raise _BeyondLimitError(_too_deep(), line)
        for count, limit, unit in (
            (self._values, limits.RECIPE_VALUES, "keys and values"),
            (self._characters, limits.RECIPE_BYTES, "characters"),
        ):
            if count > limit:
                cause = f"with any aliases written out, it passes the limit of {limit:,} {unit}"
                raise _BeyondLimitError(cause, line)


class _StrictLoader(_BoundedLoader):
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
