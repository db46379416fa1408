"""What solves a checked, typed request. No engine imports another."""
