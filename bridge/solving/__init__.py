"""From what users hold to what engines take, and back."""
