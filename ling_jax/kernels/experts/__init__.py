"""The routed experts: a gated MLP for each (token, chosen expert), and their weighted sum."""
