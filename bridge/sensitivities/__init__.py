"""Requests whose saved rows are more than the state, on either engine.

`forward` solves for sensitivities alongside the state, and `effects` gives their jumps. `observer`
turns both into what `observe=` and `wrt=` ask for.
"""
