"""Where the Julia environment is, and whether it can be used. Nothing here starts Julia."""

from __future__ import annotations

import json
import os
import shutil
import tomllib
import zlib
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

NAME = "BridgeEngine"
INSTALL = "`python -m bridge install`"
RECORD = "environment.json"  # written last, so it marks an install that finished

_ROOT = Path(__file__).resolve().parents[2]
# The wheel carries the Julia package inside the Python one, and a checkout has it alongside.
PACKAGE = _ROOT / "_julia" if (_ROOT / "_julia").is_dir() else _ROOT.parent / "julia"


@dataclass(frozen=True)
class Environment:
    julia: str
    project: Path

    def dependencies(self) -> set[str]:
        """The packages that the project can load by name."""
        return set(_read(self.project / "Project.toml").get("deps", ()))

    def added(self) -> list[str]:
        """The packages that `install --add` gave it."""
        ours = _read(self.project / "Project.toml").get("preferences", {}).get(NAME, {})
        return [name for name in ours.get("added", ()) if name in self.dependencies()]

    def fault(self) -> str | None:
        """What keeps it from being used, as a clause."""
        if not shutil.which(self.julia):
            return f"there is no Julia at {self.julia}"
        return project_fault(self.project)


def home() -> Path:
    """Each copy of the package has its own, since its project refers to that copy."""
    if given := os.environ.get("BRIDGE_JULIA_HOME"):
        return Path(given)
    import platformdirs

    return platformdirs.user_data_path("bridge") / f"julia-{zlib.crc32(bytes(PACKAGE)):08x}"


def users_own() -> Environment | None:
    """The one that juliacall's own variables name."""
    julia, project = (os.environ.get(f"PYTHON_JULIACALL_{x}") for x in ("EXE", "PROJECT"))
    return Environment(julia, Path(project).absolute()) if julia and project else None


def find() -> Environment | None:
    if own := users_own():
        return own
    try:
        record = json.loads((home() / RECORD).read_text())
        return Environment(record["julia"], Path(record["project"]))
    except (OSError, ValueError, KeyError):
        return None


def missing() -> str | None:
    """Why there is no environment to use, with the remedy."""
    environment = find()
    if environment is None:
        begun = (home() / "project").exists()
        state = "was only half installed" if begun else "is not installed"
        return f"the Julia environment {state}. Run {INSTALL}"
    fault = environment.fault()
    return fault and f"{fault}. Run {INSTALL}"


def project_fault(project: Path) -> str | None:
    manifests = [_read(path) for path in sorted(project.glob("*Manifest*.toml"))]
    found = {name: x[0] for m in manifests for name, x in m.get("deps", {}).items()}
    if NAME not in found or NAME not in _read(project / "Project.toml").get("deps", ()):
        return f"the Julia project {project} lacks bridge's packages"
    if (project / found[NAME].get("path", "")).resolve() != PACKAGE:
        return f"the Julia project {project} belongs to another copy of bridge"
    for name, version in pins().items():
        if (has := found.get(name, {}).get("version")) != version:
            return f"the Julia project {project} has {name} {has or 'missing'}, not {version}"
    return None


def locks() -> dict[str, Path]:
    """The Manifest that is installed on each series of Julia, like "1.10"."""
    paths = sorted((PACKAGE / "lock").glob("Manifest-v*.toml"))
    return {path.stem.removeprefix("Manifest-v"): path for path in paths}


@cache
def pins() -> dict[str, str]:
    """The versions of the packages that BridgeEngine names, where all the locks agree."""
    direct, found = _read(PACKAGE / "Project.toml")["deps"], {}
    for name in direct:
        entries = [_read(path)["deps"][name][0] for path in locks().values()]
        if len({x.get("git-tree-sha1") for x in entries}) == 1 and "git-tree-sha1" in entries[0]:
            found[name] = entries[0]["version"]
    return found


def _read(path: Path) -> dict[str, Any]:
    try:
        return _parsed(path, path.stat().st_mtime_ns)
    except (OSError, ValueError):
        return {}


@lru_cache(maxsize=8)
def _parsed(path: Path, modified: int) -> dict[str, Any]:
    return tomllib.loads(path.read_text(encoding="utf-8"))
