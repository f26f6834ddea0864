"""The CUDA back end, which launches the kernels of `ptx`."""
