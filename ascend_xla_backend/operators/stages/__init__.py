"""The seven stages of a build. Each says what it `needs`, and can `run` into a folder."""
