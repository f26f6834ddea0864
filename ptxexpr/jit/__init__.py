"""The compiler of loops, operators as LLVM vectors, and threads to run native code."""
