"""Stage 4: orders the work in each basic block, and plans how the cube takes its part."""
