"""SciPy's `solve_ivp` and `odeint`, compiled, and `problem` for going on to a sweep."""

from bridge.scipy.ivp import problem, solve_ivp
from bridge.scipy.odepack import odeint

__all__ = ["odeint", "problem", "solve_ivp"]
