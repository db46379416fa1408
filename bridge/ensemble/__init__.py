"""The members of an ensemble, the workers that solve them, and totals over them."""
