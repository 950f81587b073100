"""Models how long a Program takes on its chip, and says why. It needs no tensor data."""
