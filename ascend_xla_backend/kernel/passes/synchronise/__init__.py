"""Stage 7, synchronisation insertion: the flags and barriers that order the pipes and the cores."""
