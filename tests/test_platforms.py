"""Objects for Windows and macOS, which any machine can emit and inspect."""

import re
import struct

import numpy as np
import pytest
from scipy import special

from bridge import de
from bridge.engines.builtin.targets import llvm_compile
from bridge.engines.builtin.targets.llvm_compile import WINDOWS_NAMES, Machine


def library(u, p, t):
    """It calls out to C's library, and to subroutines, from a frame of several pages."""
    x = np.hypot(u[0], p) + np.arctan2(u[1], t) + special.gamma(u[2]) + special.erf(u[3])
    return np.sin(u) * x + np.floor(p) - np.exp(np.roll(u, 1)) ** p + np.cbrt(u[4])


def emitted(monkeypatch, jit, *machine):
    machine = Machine(*machine)
    monkeypatch.setattr(llvm_compile, "host", lambda: machine)
    prob = jit(de.ODEProblem(library, np.ones(24), 1, 1.5))
    text = de.kernel_source(de.EnsembleProblem(prob, p=[1, 2]), de.Tsit5(), saveat=0.5)
    module, target = machine.optimised(text)
    return machine.compile(text), target.emit_assembly(module)


def elf_sections(code, wanted, layout):
    """The entries of all sections of one type, each with where its names begin."""
    (start,), (count,) = struct.unpack_from("<Q", code, 40), struct.unpack_from("<H", code, 60)
    headers = [struct.unpack_from("<IIQQQQI", code, start + 64 * k) for k in range(count)]
    for _, kind, _, _, offset, size, link in headers:
        if kind == wanted:
            for entry in struct.iter_unpack(layout, code[offset : offset + size]):
                yield headers[link][4], *entry


@pytest.mark.parametrize(
    ("jit", "suffix", "processor"), [(de.jit32, "f", ("haswell", "+avx")), (de.jit, "", ("", ""))]
)
def test_a_windows_object_can_be_linked_anywhere_in_memory(monkeypatch, jit, suffix, processor):
    code, assembly = emitted(monkeypatch, jit, "x86_64-pc-windows-msvc", *processor)
    assert code[:4] == b"\x7fELF"
    symbols = elf_sections(code, 2, "<IHHQQ")
    undefined = {
        code[names + at :].split(b"\0", 1)[0].decode()
        for names, at, _, section, *_ in symbols
        if at and not section
    }
    assert {f"hypot{suffix}", f"tgamma{suffix}", "__chkstk"} <= undefined
    assert undefined <= {*WINDOWS_NAMES, "__chkstk", "memcpy", "memmove", "memset"}
    absolute_64_bits = 1
    assert {kind for _, _, kind, _, _ in elf_sections(code, 4, "<QIIq")} == {absolute_64_bits}
    # As Windows' convention has it, the entry point keeps these for its caller.
    entry = assembly[assembly.index("\nsolve:") :].split("retq")[0]
    assert all(re.search(rf"mov\w+\s+%xmm{k}, -?\d+\(%r[bs]p", entry) for k in range(6, 16))
    assert all(re.search(rf"pushq\s+%{name}", entry) for name in ("rsi", "rdi"))


def test_an_object_for_apple_silicon_needs_only_the_c_library(monkeypatch):
    code, assembly = emitted(monkeypatch, de.jit32, "arm64-apple-darwin23.0.0", "apple-m1", "")
    assert struct.unpack_from("<II", code) == (0xFEEDFACF, 0x0100000C)  # Mach-O, for arm64
    assert "\n_solve:" in assembly and len(re.findall(r"fmla\.4s", assembly)) > 10
    called = set(re.findall(r"\bbl\s+_([\w-]+)$", assembly, re.MULTILINE))
    assert {"hypotf", "tgammaf"} <= called <= {*WINDOWS_NAMES, "bzero", "memcpy", "memset"}
    assert not re.search(r"\b[wx]18\b", assembly)  # which the system keeps for itself
