"""Traced versions of the functions of Python, NumPy and SciPy."""
