"""Evaluates a formula on memory that a C library got from cudaMalloc.

nvcc -shared -Xcompiler -fPIC -o libreadings.so readings.c
python readings.py ./libreadings.so
"""

import ctypes
import sys

import ptxexpr as px

library = ctypes.CDLL(sys.argv[1])
library.readings_new.argtypes = [ctypes.c_size_t]
library.readings_new.restype = ctypes.c_void_p  # or ctypes would cut the address to 32 bits
library.readings_free.argtypes = [ctypes.c_void_p]

address = library.readings_new(1000)
table = px.DeviceArray.from_pointer(address, (500, 2), "float32")
print(px.evaluate("x0*x1", table).to_numpy()[:4])

library.readings_free(address)
try:
    px.evaluate("x0*x1", table)
except px.PtxExprError as error:
    print(error)
