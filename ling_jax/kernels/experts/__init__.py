"""The routed experts: a SwiGLU for each (token, chosen expert), and their weighted sum."""
