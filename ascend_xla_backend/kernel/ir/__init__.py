"""The tile IR: two-dimensional SSA tiles, scalars and structured control flow."""
