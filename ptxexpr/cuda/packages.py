"""Advises on a CUDA package that failed to load, from what is installed."""

from ptxexpr.util import forks

BINDINGS = "cuda-bindings"
_NVRTC = {12: "nvidia-cuda-nvrtc-cu12", 13: "nvidia-cuda-nvrtc"}


def installed(name: str) -> str | None:
    """Return a distribution's version, or None if it is not installed."""
    metadata = forks.load("importlib.metadata")
    try:
        return str(metadata.version(name))
    except metadata.PackageNotFoundError:
        return None


def advice_for_bindings(cuda: int | None = None) -> str:
    """Return advice for bindings that failed to import. `cuda` is the driver's major version."""
    return _advice(BINDINGS, cuda)


def advice_for_nvrtc() -> str:
    """Return advice for an NVRTC that failed to load. It needs the bindings' major version."""
    if (bindings := installed(BINDINGS)) is None:
        return advice_for_bindings()
    if (cuda := int(bindings.partition(".")[0])) not in _NVRTC:
        return f"{BINDINGS} {bindings} is not supported; {_install(None)}"
    return _advice(_NVRTC[cuda], cuda)


def _advice(name: str, cuda: int | None) -> str:
    if (version := installed(name)) is None:
        return f"{name} is missing; {_install(cuda)}"
    return (
        f"{name} {version} is installed, so it is damaged, hidden by another copy, or in conflict "
        "with another package; see what `pip check` says"
    )


def _install(cuda: int | None) -> str:
    extra = "[cu12] or [cu13]" if cuda is None else f"[cu{min(cuda, max(_NVRTC))}]"
    return f"install ptxexpr with its {extra} extra"
