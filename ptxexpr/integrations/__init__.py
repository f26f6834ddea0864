"""Other tools' searches on ptxexpr. Importing a module here imports its tool."""
