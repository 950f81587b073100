"""What runs Programs for JAX."""
