"""julia/install.jl with Julia's own Pkg, on a small local registry. No SciML package is needed."""

import os
import shutil
import subprocess
import tomllib
import uuid
from pathlib import Path

import pytest

from bridge.engines.julia import environment, install

needs_julia = pytest.mark.skipif(not shutil.which("julia"), reason="there is no julia on PATH")

# name: {version: compat}. Solver 1.0.0 and Arrays 1.0.0 get locked, before the others are out.
RELEASES = {
    "Arrays": {"1.0.0": {}, "1.1.0": {}, "2.0.0": {}},
    "Solver": {"1.0.0": {"Arrays": "1"}, "1.1.0": {"Arrays": "1"}},
    "Vendor": {"1.0.0": {"Arrays": "1"}},
    "Chemistry": {"1.0.0": {"Arrays": "1"}, "2.0.0": {"Arrays": "2"}},
    "Modern": {"1.0.0": {"Arrays": "2"}},
}


def identity(name):
    return str(uuid.uuid5(uuid.NAMESPACE_OID, name))


def table(heading, entries):
    return f"[{heading}]\n" + "".join(f'{key} = "{value}"\n' for key, value in entries.items())


def write_package(folder, name, version, needs):
    (folder / "src").mkdir(parents=True, exist_ok=True)
    (folder / "src" / f"{name}.jl").write_text(f"module {name} end\n")
    head = f'name = "{name}"\nuuid = "{identity(name)}"\nversion = "{version}"\n'
    (folder / "Project.toml").write_text(head + table("deps", {x: identity(x) for x in needs}))


class World:
    """A depot with one registry, whose packages are git repositories beside it."""

    def __init__(self, root):
        self.root, self.registry, self.trees = root, root / "depot/registries/Local", {}
        # Julia's own depot has Pkg compiled. The user's is left out, since it has other registries.
        bundled = subprocess.check_output(["julia", "-e", "print(Sys.STDLIB)"], text=True)
        self.depots = os.pathsep.join(map(str, [root / "depot", Path(bundled).parents[1]]))
        for name, releases in RELEASES.items():
            for version, needs in releases.items():
                write_package(root / name, name, version, needs)
                for command in ("init -q", "add .", "commit -qm release", "rev-parse HEAD^{tree}"):
                    git = ["git", "-c", "user.name=test", "-c", "user.email=", *command.split()]
                    said = subprocess.check_output(git, cwd=root / name, text=True)
                self.trees[name, version] = said.strip()
        write_package(root / "Engine", "BridgeEngine", "0.1.0", ["Solver"])
        self.lock = root / "Engine" / "Manifest-v.toml"
        entries = ['[[deps.BridgeEngine]]\ndeps = ["Solver"]\npath = "."\nversion = "0.1.0"\n']
        entries[0] += f'uuid = "{identity("BridgeEngine")}"\n'
        for name in ("Arrays", "Solver", "Vendor"):
            facts = {"uuid": identity(name), "git-tree-sha1": self.trees[name, "1.0.0"]}
            entries.append(table(f"[deps.{name}]", {**facts, "version": "1.0.0"}))
            entries.append('deps = ["Arrays"]\n' * (name != "Arrays"))
        self.lock.write_text("".join(entries))

    def publish(self, releases):
        listed = []
        for name, versions in releases.items():
            (folder := self.registry / name).mkdir(parents=True, exist_ok=True)
            about = f'name = "{name}"\nuuid = "{identity(name)}"\nrepo = "{self.root / name}"\n'
            (folder / "Package.toml").write_text(about)
            files = {
                "Versions": {v: {"git-tree-sha1": self.trees[name, v]} for v in versions},
                "Deps": {v: {x: identity(x) for x in needs} for v, needs in versions.items()},
                "Compat": versions,
            }
            for stem, entries in files.items():
                text = "".join(table(f'"{v}"', entry) for v, entry in entries.items())
                (folder / f"{stem}.toml").write_text(text)
            listed.append(f'{identity(name)} = {{ name = "{name}", path = "{name}" }}\n')
        head = f'name = "Local"\nuuid = "{identity("Local")}"\n[packages]\n'
        (self.registry / "Registry.toml").write_text(head + "".join(listed))

    def install(self, project, *arguments):
        project.mkdir(exist_ok=True)
        command = ["julia", "--startup-file=no", f"--project={project}"]
        command += [environment.PACKAGE / "install.jl", self.lock, "BridgeEngine", *arguments]
        own = {"JULIA_DEPOT_PATH": self.depots, "JULIA_PKG_SERVER": "", "JULIA_PKG_OFFLINE": "no"}
        return subprocess.run(command, env=os.environ | own, capture_output=True, text=True)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return World(tmp_path_factory.mktemp("world"))


@pytest.fixture
def world(built):
    built.publish(RELEASES)
    return built


def versions(project, done):
    assert done.returncode == 0, done.stderr
    deps = tomllib.loads((project / "Manifest.toml").read_text())["deps"]
    return {name: entry["version"] for name, (entry,) in deps.items() if name != "BridgeEngine"}


PINNED = {"Arrays": "1.0.0", "Solver": "1.0.0"}


@needs_julia
def test_later_releases_and_narrowed_compat_change_nothing(world, tmp_path):
    world.publish(RELEASES | {"Solver": {"1.0.0": {"Arrays": "1.1"}, "1.1.0": {"Arrays": "1"}}})
    assert versions(tmp_path, world.install(tmp_path)) == PINNED
    assert versions(tmp_path, world.install(tmp_path, "Vendor")) == PINNED | {"Vendor": "1.0.0"}


@needs_julia
def test_added_packages_move_no_pin_and_stay(world, tmp_path):
    expected = PINNED | {"Chemistry": "1.0.0"}
    assert versions(tmp_path, world.install(tmp_path, "--add", "Chemistry", "Arrays")) == expected
    assert versions(tmp_path, world.install(tmp_path, "Vendor")) == expected | {"Vendor": "1.0.0"}
    assert environment.Environment("", tmp_path).added() == ["Chemistry", "Arrays"]


@needs_julia
def test_a_project_of_the_users_own_gives_way_to_the_pins(world, tmp_path):
    (tmp_path / "Project.toml").write_text(table("deps", {"Chemistry": identity("Chemistry")}))
    entries = [
        table(f"[deps.{x}]", {"uuid": identity(x), "git-tree-sha1": world.trees[x, "2.0.0"]})
        + 'version = "2.0.0"\n'
        for x in ("Arrays", "Chemistry")
    ]
    manifest = 'manifest_format = "2.0"\n' + "".join(entries) + 'deps = ["Arrays"]\n'
    (tmp_path / "Manifest.toml").write_text(manifest)
    assert versions(tmp_path, world.install(tmp_path)) == PINNED | {"Chemistry": "1.0.0"}


@needs_julia
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("Modern", "Modern conflicts with Arrays 1.0.0, which bridge pins."),
        ("Chemstry", "Chemstry"),
    ],
)
def test_what_cannot_be_added_is_named(world, tmp_path, name, message):
    done = world.install(tmp_path, "--add", "Chemistry", name)
    assert done.returncode == 1 and message in done.stderr and "Stacktrace" not in done.stderr


@pytest.mark.parametrize("series", environment.locks())
def test_a_lock_has_all_that_can_be_asked_of_it(series):
    lock = tomllib.loads(environment.locks()[series].read_text())
    assert lock["julia_version"].startswith(f"{series}.")
    assert {*install.REQUIRED, *install.VENDORS.values()} <= lock["deps"].keys()
    project = tomllib.loads((environment.PACKAGE / "Project.toml").read_text())
    assert lock["deps"][environment.NAME][0]["deps"] == sorted(project["deps"])
