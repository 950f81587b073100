"""The graph compiler's two representations: tensor operations, and loop nests."""
