"""The files that this Python needs, wherever it is installed, and nothing that lies near them."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from functools import cache
from pathlib import Path

from rollmill.pipeline.errors import InputError

PACKAGES_INSIDE = "/packages"
_SYSTEM_LIBRARIES = ("/usr/lib", "/usr/lib64", "/lib", "/lib64")
_LIBRARY_IN_LDD = re.compile(r"^\t(?:\S+ => )?(/.+) \(0x", re.MULTILINE)


def interpreter() -> Path:
    """The real one, behind any virtual environment."""
    found = Path(sys.executable).resolve()
    if sys.prefix != sys.base_prefix and found.is_relative_to(Path(sys.prefix).resolve()):
        name = f"python{sysconfig.get_python_version()}{sys.abiflags}"
        return Path(sys.base_exec_prefix, "bin", name).resolve()  # `venv --copies` made no link
    return found


def package_paths(name: str) -> list[Path]:
    """An installed package, and the folder of libraries that its wheel may have brought."""
    spec = importlib.util.find_spec(name) if name.isidentifier() else None
    if spec is None or not spec.has_location or spec.origin is None:
        raise InputError(f"env.packages names '{name}', which is not an installed package.")
    path = Path(spec.origin).parent if spec.submodule_search_locations else Path(spec.origin)
    return [found for found in (path, path.with_name(f"{name}.libs")) if found.exists()]


@cache
def python_mounts(packages: tuple[str, ...]) -> tuple[str, ...]:
    """Arguments for bubblewrap."""
    mounts = ["--ro-bind-try", "/etc/ld.so.cache", "/etc/ld.so.cache"]
    for folder in map(Path, _SYSTEM_LIBRARIES):
        if folder.is_symlink():
            mounts += ["--symlink", str(folder.readlink()), str(folder)]
        elif folder.is_dir():
            mounts += ["--ro-bind", str(folder), str(folder)]

    standard = {
        Path(prefix).resolve() / sys.platlibdir / Path(os.__file__).parent.name
        for prefix in (sys.base_prefix, sys.base_exec_prefix)
    }
    extras = [path for name in packages for path in package_paths(name)]
    compiled = [file for folder in standard for file in folder.glob("lib-dynload/*.so")]
    compiled += [file for folder in extras for file in folder.rglob("*.so")]
    libraries = _libraries_of([interpreter(), *compiled])
    shown = [*map(Path, _SYSTEM_LIBRARIES), *extras]
    for path in sorted({interpreter(), *standard, *libraries}):
        if not any(map(path.is_relative_to, shown)):
            mounts += ["--ro-bind", str(path), str(path)]
            shown.append(path)
    for installed in (folder / "site-packages" for folder in standard):
        if installed.is_dir() and not installed.is_symlink():
            mounts += ["--tmpfs", str(installed), "--remount-ro", str(installed)]
    for path in extras:
        mounts += ["--ro-bind", str(path), f"{PACKAGES_INSIDE}/{path.name}"]
    # A moved package no longer finds a library by its relative path, as conda's expect to.
    own = {str(path.parent) for path in libraries if path in shown}
    if own:
        mounts += ["--setenv", "LD_LIBRARY_PATH", ":".join(sorted(own))]
    return tuple(mounts)


def _libraries_of(binaries: list[Path]) -> set[Path]:
    if (ldd := shutil.which("ldd")) is None:
        return set()
    listing = subprocess.run([ldd, *binaries], capture_output=True, text=True, check=False)
    return {Path(os.path.normpath(path)) for path in _LIBRARY_IN_LDD.findall(listing.stdout)}
