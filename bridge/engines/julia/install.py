"""`python -m bridge install`."""

from __future__ import annotations

import json
import os
import re
import shutil
import ssl
import subprocess
import sys
import urllib.error
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout
from juliapkg.compat import Compat
from juliapkg.find_julia import find_julia, julia_version

from bridge.engines.julia import environment
from bridge.engines.julia.backends import VENDORS
from bridge.engines.julia.environment import Environment
from bridge.errors import BridgeError

PACKAGE_SERVER = "https://pkg.julialang.org"
PATIENCE = 5  # seconds, for the package server to answer
# juliacall loads PythonCall by name, and the README of diffeqpy does so with SparseArrays.
REQUIRED = (environment.NAME, "PythonCall", "SparseArrays")


def install(
    julia: str | None, project: Path | None, vendors: Sequence[str], added: Sequence[str]
) -> None:
    """Each step can be repeated, and the environment counts as installed only after the last."""
    packages, added = [*REQUIRED, *(VENDORS[vendor] for vendor in vendors)], _names(added)
    home = environment.home()
    home.mkdir(parents=True, exist_ok=True)
    lock = FileLock(home / "install.lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        _say("Waiting for another install to finish")
        lock.acquire()
    try:
        _install(home, julia, project, packages, added)
    finally:
        lock.release()


def _names(given: Sequence[str]) -> list[str]:
    """Packages are often written with .jl, and lists with commas."""
    names = [x.removesuffix(".jl") for x in re.findall(r"[^,\s]+", " ".join(given))]
    for name in names:
        if not name.isidentifier():
            raise BridgeError(f"--add takes names of Julia packages, like Sundials; got {name!r}.")
    return names


def _install(
    home: Path, julia: str | None, project: Path | None, packages: list[str], added: list[str]
) -> None:
    before = environment.find()
    if julia and (fault := _julia_fault(julia)):
        raise BridgeError(f"--julia must name Julia {' or '.join(_usable())}, but {fault}.")
    project = (project or (before.project if before else home / "project")).absolute()
    has = Environment("", project).dependencies()
    if environment.project_fault(project) or not has.issuperset([*packages, *added]):
        _need_network()
    _say("Looking for Julia")
    julia = julia or (
        before.julia if before and not _julia_fault(before.julia) else _find_or_fetch(home)
    )
    target = Environment(os.path.abspath(shutil.which(julia) or julia), project)
    project.mkdir(parents=True, exist_ok=True)

    with _restored_on_failure(project):
        _say(f"Installing and precompiling the packages in {project}, with {target.julia}")
        script, pins = environment.PACKAGE / "install.jl", environment.locks()[_series(julia)]
        command = [target.julia, f"--project={project}", "--startup-file=no", str(script)]
        command += [str(pins), *packages, "--add", *added]
        # Otherwise PythonCall would download a Python of its own as it precompiles.
        python = {"JULIA_PYTHONCALL_EXE": sys.executable, "JULIA_CONDAPKG_BACKEND": "Null"}
        _run(command, python, "Julia could not install the packages")

        _say("Solving an ensemble")
        chosen = {"PYTHON_JULIACALL_EXE": target.julia, "PYTHON_JULIACALL_PROJECT": str(project)}
        _run([sys.executable, "-m", "bridge", "check", "julia", "cpu"], chosen, "A solve failed")
    draft = home / f"{environment.RECORD}.new"
    draft.write_text(json.dumps({"julia": target.julia, "project": str(project)}))
    draft.replace(home / environment.RECORD)
    _say("The Julia engine is ready")


def _run(command: list[str], variables: dict[str, str], failure: str) -> None:
    if subprocess.run(command, env={**os.environ, **variables}).returncode:
        raise BridgeError(f"{failure}; the cause is above. The environment is as it was.")


@contextmanager
def _restored_on_failure(project: Path) -> Iterator[None]:
    def files() -> list[Path]:
        return [*project.glob("*Project.toml"), *project.glob("*Manifest*.toml")]

    contents = {path: path.read_bytes() for path in files()}
    try:
        yield
    except BaseException:
        for path in files() - contents.keys():
            path.unlink()
        for path, text in contents.items():
            path.write_bytes(text)
        raise


def _usable() -> list[str]:
    """The series of Julia that have pins and that this Python can load, like "1.10"."""
    # From 1.12 Julia needs OpenSSL 3.5, and in one process it gets the one that Python has loaded.
    return [x for x in environment.locks() if x == "1.10" or ssl.OPENSSL_VERSION_INFO >= (3, 5)]


def _series(julia: str) -> str:
    version = julia_version(julia)
    return f"{version.major}.{version.minor}" if version else ""


def _julia_fault(julia: str) -> str | None:
    series = _series(julia)
    if series in _usable():
        return None
    if series in environment.locks():
        return f"Julia {series} needs OpenSSL 3.5, and this Python has {ssl.OPENSSL_VERSION}"
    return f"{julia} is Julia {series}" if series else f"{julia} is no Julia executable"


def _find_or_fetch(home: Path) -> str:
    versions = Compat.parse(", ".join(f"~{series}" for series in _usable()))
    try:
        return str(find_julia(versions, str(home / "julia"), install=True)[0])
    except Exception as error:
        raise BridgeError(
            f"Julia {' or '.join(_usable())} was not found and could not be fetched ({error}); "
            "install it and name it with --julia."
        ) from error


def _need_network() -> None:
    """Julia's package manager takes minutes to give up, and does so in many lines."""
    server = os.environ.get("JULIA_PKG_SERVER", PACKAGE_SERVER)
    if not server or os.environ.get("JULIA_PKG_OFFLINE", "").lower() in ("true", "yes", "1"):
        return
    address = server if "://" in server else f"https://{server}"
    try:
        urllib.request.urlopen(f"{address}/registries", timeout=PATIENCE).close()
    except urllib.error.HTTPError:
        return  # it answered, and may want the credentials that Julia has
    except OSError as error:
        reason = getattr(error, "reason", error)
        raise BridgeError(
            f"Installing needs the network, and {address} cannot be reached ({reason})."
        ) from None


def _say(step: str) -> None:
    print(f"[bridge] {step}", flush=True)
