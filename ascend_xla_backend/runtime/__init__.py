"""What runs Programs for JAX: the `Runtime` protocol, and the emulator that implements it."""
