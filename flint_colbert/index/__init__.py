"""Building and opening an index, with its ids and texts."""
