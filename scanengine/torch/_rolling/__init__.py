"""Finding the loops in a recording."""
