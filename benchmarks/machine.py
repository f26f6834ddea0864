"""The hardware and the software that a result was measured on."""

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
THREADS_VARIABLE = "NUMBA_NUM_THREADS"


def thread_count() -> int:
    """Return the number of threads that docs/api.md says ptxexpr uses. Peers get as many."""
    given = int(os.environ.get(THREADS_VARIABLE) or 0)
    return given or len(os.sched_getaffinity(0))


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
    """Of Python, ptxexpr, and those of its dependencies and peers that are installed."""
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
