"""Ensembles of differential equations, written in plain Python, on a GPU or all CPU cores."""

__version__ = "0.1.0"
