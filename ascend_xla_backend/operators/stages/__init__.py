"""The seven stages of a build.

In each, `needs` returns all that the stage depends on, and `run` holds its gate, writes its
artefacts into a folder and returns a line for the log. `FAILURE` is the kind of an error that names
no other.
"""
