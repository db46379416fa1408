"""LLVM text to machine code in this process, through llvmlite."""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from threading import Lock
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from bridge.engines.builtin.targets import disk_cache
from bridge.graph.ops import OPS

# What a kernel may call, by its name in Windows' C library. That has no fabsf, which is inlined.
_MATHS = {op.c for op in OPS.values() if op.c and op.c != "fabs"} | {"fma"}
WINDOWS_NAMES = {name + suffix: name + suffix for name in _MATHS for suffix in ("", "f")}
WINDOWS_NAMES |= {"hypotf": "_hypotf"}
_libraries = itertools.count()
_emitting = Lock()


@dataclass(frozen=True)
class Machine:
    triple: str
    processor: str
    features: str

    @cached_property
    def vector_bytes(self) -> int:
        features = self.features.split(",")
        return 64 if "+avx512f" in features else 32 if "+avx" in features else 16

    @property
    def windows(self) -> bool:
        return "windows" in self.triple

    def target(self) -> llvm.TargetMachine:
        """Windows has only LLVM's older linker, which wants ELF, and may put a constant out of
        32-bit reach of the code. Elsewhere, JITLink keeps them together."""
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        triple = self.triple + "-elf" * self.windows
        return llvm.Target.from_triple(triple).create_target_machine(
            cpu=self.processor,
            features=self.features,
            opt=1,  # 2 adds only a pass of scheduling, which takes long and gains nothing
            reloc="static" if self.windows else "pic",
            codemodel="large" if self.windows else "small",
            jit=True,
        )

    def optimised(self, text: str) -> tuple[llvm.ModuleRef, llvm.TargetMachine]:
        """The module and its target. The text is vector code already, and needs few passes."""
        target = self.target()
        if self.windows:
            # It probes a large frame with __chkstk, and may overwrite what lies below the stack.
            # Its own convention would pass a subroutine's vectors through memory.
            text = text.replace('"probe-stack"="inline-asm"', "noredzone")
            text = text.replace(" fastcc ", " x86_64_sysvcc " if "x86_64" in self.triple else " ")
        module = llvm.parse_assembly(text, context=llvm.create_context())
        module.triple, module.data_layout = target.triple, str(target.target_data)
        module.verify()
        passes = llvm.create_new_module_pass_manager()
        passes.add_always_inliner_pass()
        passes.add_sroa_pass()
        passes.add_aggressive_dce_pass()
        passes.run(module, llvm.create_pass_builder(target, llvm.create_pipeline_tuning_options()))
        return module, target

    def compile(self, text: str) -> bytes:
        module, target = self.optimised(text)
        with _emitting:
            _reorder(False)
            try:
                return bytes(target.emit_object(module))
            finally:
                _reorder(True)


def _reorder(wanted: bool) -> None:
    """The text's own order spills less than LLVM's. These options are Numba's too."""
    llvm.set_option("bridge", f"-enable-misched={int(wanted)}")
    llvm.set_option("bridge", f"-disable-machine-sink={int(not wanted)}")


@cache
def host() -> Machine:
    features = llvm.get_host_cpu_features().flatten()
    return Machine(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


@cache
def _jit() -> llvm.LLJIT:
    return llvm.create_lljit_compiler(host().target(), use_jit_link=not host().windows)


def load(text: str, name: str) -> Callable[[bytes, ctypes.c_void_p, int], None]:
    """The entry point `name`, as a function that releases the GIL."""
    machine = host()
    identity = f"{llvmlite.__version__} {llvm.llvm_version_info} {machine}\n{text}"
    code = disk_cache.cached(identity, lambda: machine.compile(text))
    builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
    if machine.windows:  # a search of the process might find the old msvcrt's functions first
        for ours, theirs in WINDOWS_NAMES.items():
            address = ctypes.cast(ctypes.cdll.ucrtbase[theirs], ctypes.c_void_p).value
            builder.import_symbol(ours, address)
    library = builder.export_symbol(name).link(_jit(), f"kernel{next(_libraries)}")
    entry: Any = ctypes.CFUNCTYPE(None)(library[name])
    entry.argtypes = None  # which halves the cost of a call
    entry.library = library  # the code is freed with this
    return entry
