"""Plans a deployment from a config alone, by reading the program that each rank would run."""
