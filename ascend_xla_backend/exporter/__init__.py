"""Writes Programs and Executables as a library of PTO C++, with what builds and tests it."""
