"""Builds and runs a ladder of kernels on a card, and compares each with the emulator."""
