"""Stage 7: inserts the flags and barriers that order the pipes and the cores."""
