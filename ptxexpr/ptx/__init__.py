"""PTX generation: a typed builder and the kernels written with it. Text out; no device needed."""
