"""The files of a Julia environment, for tests that do not start Julia."""

import json
import sys

from bridge.engines.julia import environment


def write_project(project, path=environment.PACKAGE, packages=(), **versions):
    project.mkdir(parents=True, exist_ok=True)
    names = ["BridgeEngine", "PythonCall", "SparseArrays", *packages]
    (project / "Project.toml").write_text("[deps]\n" + "".join(f'{x} = "x"\n' for x in names))
    entries = [f"[[deps.BridgeEngine]]\npath = {json.dumps(str(path))}"]
    entries += [
        f'[[deps.{k}]]\nversion = "{x}"' for k, x in (environment.pins() | versions).items()
    ]
    (project / "Manifest.toml").write_text("\n".join(entries))


def record(home):
    found = {"julia": sys.executable, "project": str(home / "project")}
    (home / environment.RECORD).write_text(json.dumps(found))
