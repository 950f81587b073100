"""The `ling-jax` command line, with one module for each subcommand."""
