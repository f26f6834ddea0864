"""Imports and exports DLPack capsules.

No deleter is written in Python or called from it, because a deleter may run on any thread, while an
exception is pending, or after the interpreter has shut down. An imported capsule stays unconsumed,
so its producer's destructor frees it. An exported capsule is made by NumPy, and then has its device
field overwritten.
"""

import ctypes
from typing import Any, NamedTuple

import numpy as np

from ptxexpr.util.strided import Shape, View, bytes_at

CUDA = 2  # kDLCUDA
CUDA_MANAGED = 13  # kDLCUDAManaged

_VERSION = 1, 0
_LEGACY, _VERSIONED = b"dltensor", b"dltensor_versioned"
_READ_ONLY = 1  # DLPACK_FLAG_BITMASK_READ_ONLY
_IS_COPIED = 2  # DLPACK_FLAG_BITMASK_IS_COPIED
_TYPE_CODES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}
_NUMPY_HAS_VERSIONS = np.lib.NumpyVersion(np.__version__) >= "2.1.0"

# Declare private prototypes: setting `argtypes` on `ctypes.pythonapi` would affect the process.
_is_capsule = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),  # in elements; null if C-ordered
        ("byte_offset", ctypes.c_uint64),
    )


class _DLManagedTensorVersioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager_ctx", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("dl_tensor", _DLTensor),
    )


class Tensor(NamedTuple):
    """Describes a producer's array, whose memory lasts for as long as `capsule` does."""

    address: int
    element: str  # such as "float32"
    shape: Shape
    strides: Shape | None  # in bytes
    read_only: bool
    capsule: object


def read(producer: Any, ordinal: int, stream: int) -> Tensor:
    """Import an array on GPU `ordinal`. The producer orders `stream` after its pending writes."""
    try:
        capsule = producer.__dlpack__(stream=stream, max_version=_VERSION)
    except TypeError:  # the producer predates DLPack 1.0
        capsule = producer.__dlpack__(stream=stream)
    tensor, flags = _unpack_capsule(capsule)
    if tensor.device_type not in (CUDA, CUDA_MANAGED) or tensor.device_id != ordinal:
        raise BufferError(f"its capsule is not on cuda:{ordinal}, as __dlpack_device__ says")
    strides = None
    if tensor.strides:
        strides = tuple([step * tensor.bits // 8 for step in tensor.strides[: tensor.ndim]])
    address, shape = (tensor.data or 0) + tensor.byte_offset, tuple(tensor.shape[: tensor.ndim])
    read_only = bool(flags & (_READ_ONLY | _IS_COPIED))  # as a write to a copy would be lost
    return Tensor(address, _element_name(tensor), shape, strides, read_only, capsule)


def export(view: View, max_version: tuple[int, int] | None) -> object:
    """Return a capsule for a C-ordered view, which keeps the view's owner alive."""
    options: dict[str, Any] = {"max_version": max_version} if _NUMPY_HAS_VERSIONS else {}
    # NumPy never dereferences the device address, and only the capsule refers to this array.
    capsule = (
        (bytes_at(view.address, view.nbytes, view.owner) if view.nbytes else np.empty(0, np.uint8))
        .view(view.dtype)
        .reshape(view.shape)
        .__dlpack__(**options)
    )
    tensor, _ = _unpack_capsule(capsule)
    tensor.device_type, tensor.device_id = CUDA, view.device
    if not view.nbytes:
        tensor.data = None
    return capsule


def _unpack_capsule(capsule: object) -> tuple[_DLTensor, int]:
    """Return a capsule's DLTensor, without copying it, and its flags."""
    if _is_capsule(capsule, _LEGACY):  # a DLManagedTensor begins with its tensor
        return _DLTensor.from_address(_capsule_pointer(capsule, _LEGACY)), 0
    if not _is_capsule(capsule, _VERSIONED):
        raise BufferError(f"__dlpack__ returned {capsule!r}, which is no unused DLPack capsule")
    managed = _DLManagedTensorVersioned.from_address(_capsule_pointer(capsule, _VERSIONED))
    if managed.major != _VERSION[0]:
        raise BufferError(f"its capsule is of DLPack {managed.major}, and not {_VERSION[0]}")
    return managed.dl_tensor, managed.flags


def _element_name(tensor: _DLTensor) -> str:
    """Name the element type, as NumPy does if it has one like it."""
    if (kind := _TYPE_CODES.get(tensor.code)) is None:
        return f"elements of DLPack's type code {tensor.code}"
    name = "bool" if (kind, tensor.bits) == ("bool", 8) else f"{kind}{tensor.bits}"
    return name if tensor.lanes == 1 else f"vectors of {tensor.lanes} {name}"
