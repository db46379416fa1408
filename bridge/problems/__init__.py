"""What users hand to `solve`: problems, algorithms and callbacks."""
