"""The intermediate representation, and the bytecode that the interpreters run."""
