"""The members of an ensemble, and running them in chunks."""
