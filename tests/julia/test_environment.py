"""Life with no environment or a broken one, and the installer. No test here starts Julia."""

import http.server
import os
import socket
import subprocess
import sys
import threading
import tomllib
from importlib.metadata import version

import numpy as np
import pytest
from environments import record, write_project
from filelock import FileLock
from juliapkg.compat import Version
from reference import decay_problem

from bridge import amdgpu, cuda, de, metal, ode, oneapi
from bridge.__main__ import main
from bridge.engines.julia import environment, install, startup


def test_importing_and_probing_start_nothing():
    code = """if True:
        import sys
        from bridge import amdgpu, cuda, de, metal, ode, oneapi
        assert "bridge.engines.julia.engine" not in sys.modules
        from bridge.engines.julia import runtime
        runtime.start = None
        for name in ("_repr_html_", "__wrapped__", "_ipython_display_", "shape"):
            assert not hasattr(de, name) and not hasattr(cuda, name)
        assert "Tsit5" in dir(de) and "ROCBackend" in dir(amdgpu)
        assert not {"juliacall", "juliapkg"} & set(sys.modules)
    """
    subprocess.run([sys.executable, "-c", code], check=True)


def test_juliacall_is_pinned_to_pythoncall():
    assert environment.pins()["PythonCall"] == version("juliacall")
    project = tomllib.loads((environment.PACKAGE.parent / "pyproject.toml").read_text())["project"]
    assert f"juliacall=={environment.pins()['PythonCall']}" in project["dependencies"]


@pytest.mark.parametrize("module", [de, ode, cuda, amdgpu, metal, oneapi])
def test_another_name_says_how_to_install(module):
    with pytest.raises(AttributeError, match=r"KenCarp4.*python -m bridge install"):
        module.KenCarp4  # noqa: B018
    with pytest.raises(de.BridgeError, match="python -m bridge install"):
        module.seval("1")


def test_a_typo_gets_the_nearest_name():
    with pytest.raises(de.BridgeError, match="Did you mean 'ODEProblem'"):
        de.ODEproblem  # noqa: B018


def test_solves_fall_back_or_say_what_they_need():
    assert de.solve(decay_problem()).engine == "builtin"
    with pytest.raises(de.BridgeError, match=r"Julia engine.*not installed.*bridge install"):
        de.solve(decay_problem(), engine="julia")
    with pytest.raises(de.BridgeError, match="'builtin' or 'julia'; got 'scipy'"):
        de.solve(decay_problem(), engine="scipy")
    with pytest.raises(de.BridgeError, match=r"DAEProblem.*bridge install"):
        de.solve(de.DAEProblem(lambda du, u, p, t: du + u, [-1.0], [1.0], 1))
    ensemble = de.EnsembleProblem(decay_problem(), p=[1.0, 2.0])
    with pytest.raises(de.BridgeError, match=r"ROCBackend.*bridge install"):
        de.solve(ensemble, de.Tsit5(), amdgpu.EnsembleGPUKernel(amdgpu.ROCBackend()))
    with pytest.raises(de.BridgeError, match="cannot be compiled") as caught:
        de.solve(de.ODEProblem(lambda u, p, t: np.random.default_rng().random() - u, 1.0, 1))
    assert "bridge install" in caught.value.__notes__[-1]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: de.DAEProblem(max, [0, 0], [0], 1), "du0"),
        (lambda: de.DAEProblem(max, [0], [0], 1, differential_vars=[1, 0]), "differential_vars"),
        (lambda: de.solve(de.DAEProblem(lambda u, p, t: u, [0], [0], 1)), r"\(du, u, p, t\)"),
        (lambda: de.DDEProblem(max, [0], [0], 1), "h must be a function"),
        (lambda: de.DDEProblem(max, [0], max, 1, constant_lags=[np.nan]), "constant_lags"),
        (lambda: de.DDEProblem(max, [0], max, 1, dependent_lags=[1]), "dependent_lags"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises(de.BridgeError, match=message):
        make()


def test_the_states_of_an_environment(home):
    assert "is not installed" in environment.missing()
    write_project(home / "project")
    assert "half installed" in environment.missing()
    record(home)
    assert environment.missing() is None
    write_project(home / "project", DiffEqGPU="3.0.0")
    assert f"DiffEqGPU 3.0.0, not {environment.pins()['DiffEqGPU']}" in environment.missing()
    write_project(home / "project", path=home)
    assert "another copy of bridge" in environment.missing()
    (home / "project" / "Manifest.toml").write_text("[[deps.")
    assert "lacks bridge's packages" in environment.missing()


def test_doctor(home, capsys):
    assert main(["doctor"]) == 0
    said = capsys.readouterr().out
    assert (
        "builtin cpu     works" in said and "not installed. Run `python -m bridge install`" in said
    )
    write_project(home / "project", SciMLBase="2.0.0")
    record(home)
    assert main(["doctor"]) == 1
    assert "SciMLBase 2.0.0" in capsys.readouterr().out


def test_julia_on_another_project_or_in_a_forked_child(tmp_path, monkeypatch):
    running = type(sys)("juliacall")
    running.CONFIG = {"inited": True, "project": str(tmp_path)}
    monkeypatch.setitem(sys.modules, "juliacall", running)
    with pytest.raises(de.BridgeError, match=r"already running.*lacks bridge's packages"):
        de.seval("1")
    monkeypatch.setattr(startup, "inherited", True)
    with pytest.raises(de.BridgeError, match="forked"):
        de.seval("1")


class TestInstall:
    """With stand-ins for its two subprocesses. test_process.py runs the real ones."""

    @pytest.fixture
    def commands(self, monkeypatch):
        class Commands(list):
            outcomes = (0, 0)

        commands = Commands()

        def run(command, env):
            commands.append(command)
            outcome = commands.outcomes["check" in command]
            if "check" not in command:
                project = environment.Path(command[1].removeprefix("--project="))
                write_project(project, packages=command[command.index("--add") + 1 :])
            if outcome is KeyboardInterrupt:
                raise outcome
            return subprocess.CompletedProcess(command, outcome)

        monkeypatch.setattr(install.subprocess, "run", run)
        monkeypatch.setattr(install, "julia_version", lambda julia: Version.parse("1.10.4"))
        monkeypatch.setenv("JULIA_PKG_OFFLINE", "true")
        return commands

    def install(self, *more):
        return main(["install", "--julia", sys.executable, *more])

    def test_it_ends_with_a_solve_and_remembers_its_project(self, tmp_path, commands):
        assert self.install("--project", str(tmp_path / "mine"), "--cuda", "--metal") == 0
        assert commands[0][4] == str(environment.locks()["1.10"])
        assert commands[0][-3:] == ["CUDA", "Metal", "--add"]
        assert commands[1][-3:] == ["check", "julia", "cpu"]
        assert environment.missing() is None
        assert main(["install"]) == 0
        assert environment.find() == environment.Environment(sys.executable, tmp_path / "mine")

    @pytest.mark.parametrize("outcomes", [(1, 0), (0, 1), (KeyboardInterrupt, 0)])
    def test_what_did_not_finish_does_not_count(self, commands, outcomes):
        commands.outcomes = outcomes
        assert self.install() != 0
        assert "half installed" in environment.missing()
        commands.outcomes = (0, 0)
        assert self.install() == 0 and environment.missing() is None

    @pytest.mark.parametrize("outcomes", [(1, 0), (0, 1), (KeyboardInterrupt, 0)])
    def test_a_failure_leaves_the_environment_as_it_was(self, home, commands, outcomes):
        assert self.install() == 0
        before = {path: path.read_bytes() for path in (home / "project").iterdir()}
        commands.outcomes = outcomes
        assert self.install("--add", "Sundials") != 0
        assert {path: path.read_bytes() for path in (home / "project").iterdir()} == before
        assert environment.missing() is None

    def test_packages_as_people_type_them(self, commands, capsys):
        assert self.install("--add", "Catalyst.jl,", "Sundials", "--add", "A,B") == 0
        assert commands[0][-5:] == ["--add", "Catalyst", "Sundials", "A", "B"]
        assert self.install("--add", "Sundials@4") == 1
        assert "got 'Sundials@4'" in capsys.readouterr().err

    @pytest.mark.parametrize(
        ("version", "openssl", "message"),
        [("1.11.5", (3, 5), "is Julia 1.11"), ("1.12.5", (3, 0), "1.12 needs OpenSSL 3.5")],
    )
    def test_a_julia_that_will_not_do(
        self, commands, monkeypatch, capsys, version, openssl, message
    ):
        monkeypatch.setattr(install, "julia_version", lambda julia: Version.parse(version))
        monkeypatch.setattr(install.ssl, "OPENSSL_VERSION_INFO", openssl)
        assert self.install() == 1 and not commands
        assert message in capsys.readouterr().err

    @pytest.mark.parametrize(("openssl", "found"), [((3, 0), [10]), ((3, 5), [10, 12])])
    def test_it_picks_only_a_julia_that_has_pins(self, commands, monkeypatch, openssl, found):
        def find_julia(versions, *_, **__):
            assert [x for x in range(20) if Version.parse(f"1.{x}.3") in versions] == found
            return sys.executable, None

        monkeypatch.setattr(install, "find_julia", find_julia)
        monkeypatch.setattr(install.ssl, "OPENSSL_VERSION_INFO", openssl)
        assert main(["install"]) == 0

    def test_a_second_install_waits(self, home, commands, monkeypatch):
        home.mkdir()
        waiting = threading.Event()
        monkeypatch.setattr(install, "_say", lambda step: "Waiting" in step and waiting.set())
        second = threading.Thread(target=self.install)
        with FileLock(home / "install.lock"):
            second.start()
            assert waiting.wait(60) and not commands
        second.join()
        assert len(commands) == 2

    def test_with_no_network_it_says_so_at_once(self, commands, monkeypatch, capsys):
        monkeypatch.delenv("JULIA_PKG_OFFLINE")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        with socket.socket() as deaf:
            deaf.bind(("127.0.0.1", 0))
            monkeypatch.setenv("JULIA_PKG_SERVER", f"http://127.0.0.1:{deaf.getsockname()[1]}")
            assert self.install() == 1 and not commands
        (line,) = capsys.readouterr().err.splitlines()
        assert line.startswith("Installing needs the network")
        with http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler) as server:
            monkeypatch.setenv("JULIA_PKG_SERVER", f"http://127.0.0.1:{server.server_port}")
            threading.Thread(target=server.handle_request, daemon=True).start()
            assert self.install() == 0
        # What is complete needs no network.
        assert self.install() == 0

    def test_a_julia_that_is_not_there(self, capsys):
        assert main(["install", "--julia", os.path.join("no", "julia")]) == 1
        assert "--julia must name" in capsys.readouterr().err
