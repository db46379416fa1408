"""What a solve returns, and the ways to look at it."""
