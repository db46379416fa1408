"""The command line."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from bridge import doctor
from bridge.engines.julia.backends import VENDORS
from bridge.errors import BridgeError


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m bridge")
    commands = parser.add_subparsers(dest="command", required=True)
    install = commands.add_parser("install", help="install the Julia engine")
    install.add_argument("--julia", help="a Julia executable, in place of one found or fetched")
    install.add_argument("--project", type=Path, help="a Julia project to add the packages to")
    for vendor, package in VENDORS.items():
        install.add_argument(f"--{vendor}", action="store_true", help=f"add {package}.jl")
    install.add_argument(
        "--add",
        nargs="+",
        action="extend",
        default=[],
        metavar="PACKAGE",
        help="add Julia packages, whose names then work through de",
    )
    commands.add_parser("doctor", help="say which engines and devices work")
    check = commands.add_parser("check", help="try one engine on one device")
    check.add_argument("engine", choices=["builtin", "julia"])
    check.add_argument("device", choices=list(doctor.BACKENDS))
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    given = _parser().parse_args(arguments)
    try:
        if given.command == "doctor":
            return 0 if doctor.report() else 1
        if given.command == "check":
            print(doctor.check(given.engine, given.device))
        else:
            from bridge.engines.julia.install import install

            vendors = [x for x in VENDORS if getattr(given, x)]
            install(given.julia, given.project, vendors, given.add)
    except BridgeError as error:
        print(error, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted. It is safe to run the command again.", file=sys.stderr)
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
