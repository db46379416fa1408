"""SciML's own names, behind `de`, `ode` and the GPU modules."""
