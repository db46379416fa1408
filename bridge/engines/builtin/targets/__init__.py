"""Where a kernel runs. Each target has a renderer and a launcher."""
