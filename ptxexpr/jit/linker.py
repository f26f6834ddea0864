"""Turns LLVM IR into code in this process, through the disk cache. It needs `forks.setup()`."""

import ctypes
import functools
import hashlib
from typing import Any

import llvmlite
from llvmlite import binding as llvm

# The name that a module's text gives to its one function.
ENTRY = "entry"
# The addresses of functions that are compiled after their callers, and the symbol of that table.
LATE_TABLE, LATE_SYMBOL = (ctypes.c_int64 * 1024)(), "ptxexpr_late"
# Helpers are inlined already, and vector code is explicit. So LLVM's -O1 or -O2 would only take
# five times as long as these passes, for code that is no faster.
_PASSES = (
    "simplify_cfg",
    "sroa",
    "simplify_cfg",
    "jump_threading",
    "instruction_combine",
    "loop_rotate",
    "simplify_cfg",
)
# llvmlite 0.44 has some of them only in its legacy pass manager, which has other names.
_LEGACY_NAMES = {
    "simplify_cfg": "cfg_simplification",
    "instruction_combine": "instruction_combining",
}


@functools.cache
def host() -> tuple[str, str, str, str]:
    """Return the triple, CPU, CPU features and compiler version that object code depends on."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list them on every system
        features = ""
    return llvm.get_process_triple(), llvm.get_host_cpu_name(), features, llvmlite.__version__


def symbol_for(key: object) -> str:
    """Return a symbol that no function with another key has."""
    return f"ptxexpr_{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}"


def assemble(text: str, symbol: str) -> bytes:
    """Optimise a module, and return its object code, in which the entry is named `symbol`."""
    machine = _target_machine()
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.get_function(ENTRY).name = symbol
        module.verify()
        _optimise(module, machine)
        return bytes(machine.emit_object(module))


def _optimise(module: Any, machine: Any) -> None:
    if hasattr(llvm, "create_module_pass_manager"):
        with llvm.create_module_pass_manager() as passes:
            for name in _PASSES:
                getattr(passes, f"add_{_LEGACY_NAMES.get(name, name)}_pass")()
            passes.run(module)
        return
    with (
        llvm.create_pipeline_tuning_options() as options,
        llvm.create_pass_builder(machine, options) as builder,
        llvm.create_new_module_pass_manager() as passes,
    ):
        for name in _PASSES:
            getattr(passes, f"add_{name}_pass")()
        passes.run(module, builder)


def load(code: bytes, symbol: str) -> int:
    """Link object code against the C library and what was loaded before; return its address."""
    engine = _engine()
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return int(engine.get_function_address(symbol))


@functools.cache
def _target_machine() -> Any:
    triple, cpu, features, _ = host()
    return llvm.Target.from_triple(triple).create_target_machine(cpu, features, jit=True)


@functools.cache
def _engine() -> Any:
    """Return the owner of all the code, which lasts as long as the process."""
    llvm.check_jit_execution()
    llvm.add_symbol(LATE_SYMBOL, ctypes.addressof(LATE_TABLE))
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target_machine())
