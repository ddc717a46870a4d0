"""Takes keys, server addresses and local paths out of text."""

import json
import re
from collections.abc import Callable, Iterable
from typing import Any
from urllib.parse import urlsplit

KEY, ADDRESS, PATH = "[key]", "[address]", "[path]"

_NO_STOP = r"""[^\s'"`<>()\[\]{},;|]"""
_KEY = re.compile(
    r"\b(?:sk-[\w*.-]{16,}|hf_[A-Za-z0-9]{20,}|gh[pousr]_\w{20,}|AKIA[A-Z0-9]{16}|AIza[\w-]{30,})"
)
_NAMED_KEY = re.compile(
    r"""(\bBearer\s+|(?:api[-_ ]?key|secret|password|(?:access|auth|hf)[-_]token)['"]?\s*[=:]"""
    r"""\s*['"]?)[\w*.~+/=-]{8,}""",
    re.IGNORECASE,
)
_URL = re.compile(
    rf"\b(?!hf://)[a-z][a-z0-9+]{{1,15}}://(?=[\w/\[])(?:\[[\w:.%]+\]|{_NO_STOP})+", re.I
)
_NUMERIC_HOST = r"(?<![\w.])(?:localhost|\d{1,3}(?:\.\d{1,3}){3})(?!\.?\w)"
_INNER_HOST = r"(?<![\w.-])[\w-]+(?:\.[\w-]+)*\.(?:internal|local|lan|corp|svc)(?!\.?\w)"
_PRIVATE_URL = re.compile(
    rf"\b(?:file://|https?://(?:[^\s/@]+@|{_NUMERIC_HOST}|{_INNER_HOST}|[\w.-]+:\d)){_NO_STOP}*"
)
_HOST = re.compile(
    rf"(?:{_NUMERIC_HOST}|{_INNER_HOST}|\[[0-9a-f]*:[0-9a-f:]*:[0-9a-f]+\])(?::\d+)?"
    r"|(?<![\w.-])[a-z][\w-]*(?:\.[\w-]+)*(?<!\.py):\d{4,5}\b|(?<=host=')[^']+",
    re.IGNORECASE,
)
_PATH_START = r"(?:(?:~\w*|\.\.?)/|/(?=[\w.@~-][^/\s]*/)|[A-Za-z]:\\|\\\\(?=\w+\\))"
_QUOTED_PATH = re.compile(rf"""(?<=['"]){_PATH_START}[^'"\n]*(?=['"])""")
_PATH = re.compile(rf"(?<![\w/<.)\]\\~-]){_PATH_START}{_NO_STOP}*")
_WHOLE_PATH = re.compile(r"(?:~\w*/|\.{0,2}/|[A-Za-z]:\\)[^\n]*")
_PERSONAL_PATH = re.compile(
    r"(?<![\w/.])(?:/(?:home|Users|root|tmp|mnt|media|scratch|data|work|context|private|var)/"
    rf"|[A-Za-z]:\\Users\\){_NO_STOP}*"
)
_HOME = re.compile(r"(?:/home|/Users|[A-Za-z]:\\Users)[/\\][^/\\]+")
_HUB_CACHE = re.compile(r"models--([\w.-]+?)--([\w.-]+)/snapshots/([0-9a-f]{40})/?$")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*/?", re.ASCII)
_DATA_FILE = re.compile(r"\.(jsonl?|ndjson|[ct]sv|txt|parquet|xlsx?|gz|zst|py|ya?ml)$", re.I)
_KEY_STARTS = "sk-|hf_|gh[pousr]_|AKIA|AIza"
_PREFILTER = rf"/|\\\\|\d\.\d+\.\d+\.\d|localhost|{_KEY_STARTS}"
_LOOPBACK = {"127.0.0.1", "0.0.0.0", "::1"}


def is_path(text: str) -> bool:
    return bool(_WHOLE_PATH.fullmatch(text))


def is_hub_name(text: str) -> bool:
    """`OWNER/NAME`, which `folder/tasks.csv` only resembles."""
    return bool(_HUB_NAME.fullmatch(text)) and not _DATA_FILE.search(text)


def cached_model(path: str) -> tuple[str, str] | None:
    """The Hub name and commit of a folder in the Hub client's cache."""
    found = _HUB_CACHE.search(path)
    return (f"{found[1]}/{found[2]}", found[3]) if found else None


def base_name(path: str) -> str:
    """A file's own name says what it was, and not where."""
    if model := cached_model(path):
        return model[0]
    path = path.rstrip("/\\")
    return PATH if _HOME.fullmatch(path) else re.split(r"[/\\]", path)[-1] or PATH


class Scrubber:
    """It knows one run's own keys, addresses and paths, and the usual shapes of all others."""

    def __init__(self, keys: Iterable[str], urls: Iterable[str], paths: Iterable[str]) -> None:
        self.keys = sorted(set(keys), key=lambda key: (-len(key), key))
        hosts = {host for url in urls for host in _hosts(url)}
        folders = {path.rstrip("/") for path in paths if path.rstrip("/").count("/") > 1}
        self._hosts = re.compile(rf"(?:\b\w+://)?(?<![\w-])(?:{_any(hosts)})(?![\w-]){_NO_STOP}*")
        self._paths = re.compile(rf"(?<![\w.])(?:{_any(folders)})(?![\w-]){_NO_STOP}*")
        self.prefilter = "|".join([_PREFILTER, *map(_for_re2, sorted({*self.keys, *hosts}))])
        """An RE2 pattern. `field` changes no text that lacks it."""
        self._places = folders | (hosts - _LOOPBACK)
        self._place = re.compile(rf"(?:(?<![\w.-])|(?<=\\[nt]))(?:{_any(self._places)})(?![\w-])")
        self.private_prefilter = "|".join([_KEY_STARTS, *map(_for_re2, sorted(self._places))])
        """An RE2 pattern. `private_in` finds nothing in a text that lacks it."""

    def private_in(self, text: str) -> set[str]:
        """For what a tool gave: the run's own folders and addresses, and how any key begins."""
        keys = {f"a key that begins {key[:6]}" for key in _KEY.findall(text)}
        return keys | set(self._place.findall(text))

    def known(self, text: str) -> str:
        """For prompts in a recipe, where a look-alike may be meant."""
        text = self._hosts.sub(ADDRESS, self._without_keys(text))
        return self._paths.sub(_named_if_file, text)

    def field(self, text: str) -> str:
        """For a task's own fields, where a public link is data. They may be JSON."""
        try:
            content = json.loads(text) if text.startswith(("{", "[")) else text
        except (ValueError, RecursionError):
            content = text
        cleaned = map_strings(content, self._private)
        if isinstance(cleaned, str):
            return cleaned
        return text if cleaned == content else json.dumps(cleaned, ensure_ascii=False)

    def message(self, text: str) -> str:
        """For errors and warnings, which may quote anything."""
        text = self._without_keys(text)
        text = self.known(_QUOTED_PATH.sub(_shortened, _URL.sub(ADDRESS, text)))
        text = _NAMED_KEY.sub(rf"\1{KEY}", _KEY.sub(KEY, text))
        return _PATH.sub(_shortened, _HOST.sub(ADDRESS, text))

    def name(self, text: str) -> str:
        """For a setting or a model's name, which may be one path with spaces in it."""
        if is_path(text):
            return self.known(_KEY.sub(KEY, base_name(text)))
        if re.fullmatch(r"[\w.-]+:\d{4}", text) and "." not in text:  # a tag, such as `model:2507`
            return self.known(_KEY.sub(KEY, text))
        return self.message(text)

    def path(self, text: str) -> str:
        """For a setting that names a file or a Hub dataset, so that a relative path is one too."""
        is_local = "/" in text and "://" not in text and not is_hub_name(text)
        return self.name(base_name(text) if is_local else text)

    def _without_keys(self, text: str) -> str:
        for key in self.keys:
            text = text.replace(key, KEY)
        return text

    def _private(self, text: str) -> str:
        if _PERSONAL_PATH.match(text) and "\n" not in text:
            text = base_name(text)
        text = _KEY.sub(KEY, self.known(_PRIVATE_URL.sub(ADDRESS, text)))
        return _PERSONAL_PATH.sub(_shortened, text)


def map_strings(content: Any, change: Callable[[str], str]) -> Any:
    if isinstance(content, dict):
        return {change(name): map_strings(value, change) for name, value in content.items()}
    if isinstance(content, list):
        return [map_strings(value, change) for value in content]
    return change(content) if isinstance(content, str) else content


def _hosts(url: str) -> list[str]:
    """A host called `judge` is also a word, so it counts only with its port."""
    try:
        parts = urlsplit(url)
    except ValueError:
        return []
    return [host for host in (parts.netloc, parts.hostname) if host and not host.isalpha()]


def _shortened(path: re.Match[str]) -> str:
    return base_name(path[0])


def _named_if_file(path: re.Match[str]) -> str:
    """A folder above a run may be named after its owner."""
    return name if "." in (name := base_name(path[0])).strip(".") else PATH


def _any(texts: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"


def _for_re2(text: str) -> str:
    return "".join(f"\\x{{{ord(character):x}}}" for character in text)
