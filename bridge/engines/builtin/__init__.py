"""The built-in engine: one definition of each method, compiled for CPUs and for NVIDIA GPUs."""
