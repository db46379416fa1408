"""An interpreter of Python's bytecode that takes both sides of a traced condition."""
