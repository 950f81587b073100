"""Writes a Program as PTO C++, with what is needed to build and test it."""
