"""What a solve returns, and the ways to look at it."""

FORMAT = 2  # of pickles and stores
