"""What a solve returns, and the ways to look at it."""

FORMAT = 1  # of pickles and stores
