"""The one path from a problem to a result.

`arguments` reads a call, and `equations` traces its functions: together they make a `solver`. For
each solve, `plan` gives the request and packs members into batches, and a `study` runs those
through the loop in `chunks`. A `workspace` keeps the memory of a small solve for the next one.
`prepared` hands a solver to the user, and `reuse` keeps solvers for `de.solve`.
"""
