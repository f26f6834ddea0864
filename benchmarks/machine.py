"""Describes the hardware and the software that a result was measured on."""

import functools
import importlib.metadata
import os
import platform
import re
from pathlib import Path
from typing import Any

import ptxexpr as px
from ptxexpr.cuda.device import Device

_PACKAGES = re.compile(
    r"numpy|llvmlite|sympy|scipy|cuda-bindings|nvidia-cuda-nvrtc.*"
    r"|cupy.*|torch|triton|jax|numexpr|evogp|pyoperon|gplearn|deap|distributed"
)
THREAD_VARIABLES = "PTXEXPR_NUM_THREADS", "NUMBA_NUM_THREADS"  # the first that is set counts


def thread_count() -> int:
    """Return the number of threads that docs/api.md says ptxexpr uses. Peers get as many."""
    for name in THREAD_VARIABLES:
        if count := int(os.environ.get(name) or 0):
            return count
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def hardware(gpu: Device | None) -> dict[str, Any]:
    return {
        "cpu": _processor(),
        "threads": thread_count(),
        "system": platform.platform(),
        "gpu": gpu and gpu.name,
        "capability": gpu and gpu.capability,
        "cuda_driver": gpu and gpu.driver_version,
    }


@functools.cache
def versions() -> dict[str, str]:
    """Return the versions of Python, ptxexpr, and its installed dependencies and peers."""
    found = {
        name: package.version
        for package in importlib.metadata.distributions()
        if _PACKAGES.fullmatch(name := (package.name or "").lower().replace("_", "-"))
    }
    ours = {"python": platform.python_version(), "ptxexpr": px.__version__}
    return ours | dict(sorted(found.items()))


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    names = re.findall(r"(?m)^model name\s*: (.*)", info.read_text() if info.exists() else "")
    return names[0] if names else platform.machine()
