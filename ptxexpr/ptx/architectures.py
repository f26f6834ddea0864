"""The architectures that a module can name, and the limits that its code can work around."""

from typing import NamedTuple

from ptxexpr.errors import OptionError

# The oldest PTX version that has both the target and every instruction that we emit (6.0).
# fmt: off
_VERSIONS = {
    "sm_60": "6.0", "sm_61": "6.0", "sm_70": "6.0", "sm_75": "6.3", "sm_80": "7.0",
    "sm_86": "7.1", "sm_87": "7.4", "sm_88": "9.0", "sm_89": "7.8", "sm_90": "7.8",
    "sm_100": "8.6", "sm_103": "8.8", "sm_110": "9.0", "sm_120": "8.7", "sm_121": "8.8",
}
# fmt: on
ARCHITECTURES = tuple(_VERSIONS)
OLDEST_CAPABILITY = 60

# The driver compiles PTX for the GPU that it finds, whichever older one the text names.
DEFAULT_ARCH = "sm_75"


class Limits(NamedTuple):
    """Says what a GPU lacks. The large data-centre cards lack neither, and most others both."""

    weak_float64: bool = False  # an instruction takes as long as 16 or more in float32
    few_blocks: bool = False  # a multiprocessor has no room for 32 blocks with their shared memory


def arch_for(capability: int) -> str:
    """Return the target to name for a GPU of this compute capability, such as 90."""
    return DEFAULT_ARCH if capability >= 75 else f"sm_{OLDEST_CAPABILITY}"


def threads_can_wait(arch: str) -> bool:
    """Return whether a warp's threads can wait at a barrier for others that have diverged."""
    return int(arch.removeprefix("sm_")) >= 70


def ptx_version(arch: str) -> str:
    """Return the `.version` to declare for a target, or raise `OptionError` for an unknown one."""
    if arch not in ARCHITECTURES:
        raise OptionError(f"arch must be one of {', '.join(ARCHITECTURES)}, not {arch!r}")
    return _VERSIONS[arch]
