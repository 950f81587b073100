"""What ling_jax, the backend and sharding share: reading, validating and writing users' files.

It is internal, and imports none of them. Each function that can fail takes the type of error to
raise, so that a caller's users still have one error to catch.
"""
