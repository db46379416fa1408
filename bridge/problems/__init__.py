"""What users hold: problems, algorithms, callbacks and solutions."""
