"""The Julia engine: a pinned SciML environment, through juliacall."""
