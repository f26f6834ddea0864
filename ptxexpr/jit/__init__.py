"""Native code on the host: loops through Numba, operators through LLVM, and threads to run them."""
