"""The back ends: the CPU, a GPU, and wrappers that add chunking and deduplication."""
