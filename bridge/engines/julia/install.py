"""`python -m bridge install`."""

from __future__ import annotations

import json
import os
import shutil
import ssl
import subprocess
import sys
import urllib.error
import urllib.request
from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock, Timeout

from bridge.engines.julia import environment
from bridge.engines.julia.backends import VENDORS
from bridge.engines.julia.environment import Environment
from bridge.errors import BridgeError

PACKAGE_SERVER = "https://pkg.julialang.org"
PATIENCE = 5  # seconds, for the package server to answer


def install(julia: str | None, project: Path | None, vendors: Sequence[str]) -> None:
    """Each step can be repeated, and the environment counts as installed only after the last."""
    home = environment.home()
    home.mkdir(parents=True, exist_ok=True)
    lock = FileLock(home / "install.lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        _say("Waiting for another install to finish")
        lock.acquire()
    try:
        _install(home, julia, project, vendors)
    finally:
        lock.release()


def _install(home: Path, julia: str | None, project: Path | None, vendors: Sequence[str]) -> None:
    before = environment.find()
    if julia and not shutil.which(julia):
        raise BridgeError(f"--julia must name a Julia executable; got {julia}.")
    project = (project or (before.project if before else home / "project")).absolute()
    packages = [VENDORS[vendor] for vendor in vendors]
    has = Environment("", project).dependencies()
    if environment.project_fault(project) or not has.issuperset(packages):
        _need_network()
    _say("Looking for Julia")
    known = shutil.which(julia or (before.julia if before else ""))
    target = Environment(os.path.abspath(known or _find_or_fetch(home)), project)
    project.mkdir(parents=True, exist_ok=True)

    _say(f"Installing and precompiling the packages in {project}, with {target.julia}")
    script = str(environment.PACKAGE / "install.jl")
    command = [target.julia, f"--project={project}", "--startup-file=no", script, *packages]
    # Otherwise PythonCall would download a Python of its own as it precompiles.
    python = {"JULIA_PYTHONCALL_EXE": sys.executable, "JULIA_CONDAPKG_BACKEND": "Null"}
    if subprocess.run(command, env={**os.environ, **python}).returncode:
        raise BridgeError("Julia could not install the packages; its message is above.")

    _say("Solving an ensemble")
    chosen = {"PYTHON_JULIACALL_EXE": target.julia, "PYTHON_JULIACALL_PROJECT": str(project)}
    trial = [sys.executable, "-m", "bridge", "check", "julia", "cpu"]
    if subprocess.run(trial, env={**os.environ, **chosen}).returncode:
        raise BridgeError("The packages are installed, but a solve failed; its message is above.")
    draft = home / f"{environment.RECORD}.new"
    draft.write_text(json.dumps({"julia": target.julia, "project": str(project)}))
    draft.replace(home / environment.RECORD)
    _say("The Julia engine is ready")


def _find_or_fetch(home: Path) -> str:
    from juliapkg.compat import Compat
    from juliapkg.find_julia import find_julia

    # Julia 1.12 needs OpenSSL 3.5, and in one process it gets the one that Python has loaded.
    versions = "^1.10" if ssl.OPENSSL_VERSION_INFO >= (3, 5) else "1.10 - 1.11"
    try:
        return str(find_julia(Compat.parse(versions), str(home / "julia"), install=True)[0])
    except Exception as error:
        raise BridgeError(
            f"Julia {versions} was not found and could not be fetched ({error}); "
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
