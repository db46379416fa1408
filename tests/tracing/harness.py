"""Tracing a right-hand side and evaluating the result, without an engine."""

import numpy as np

from bridge.graph import nodes
from bridge.graph.evaluate import evaluate
from bridge.structure import parameter_structure, state_structure
from bridge.tracing import Input, ode_outputs
from bridge.tracing.ode import TIME
from bridge.tracing.signatures import Signature


class Compiled:
    def __init__(self, f, u0, p=None, tspan=(0.0, 1.0)):
        self.f, self.u0, self.p, self.tspan = f, u0, p, tspan
        self.state, self.parameters = state_structure(u0), parameter_structure(p)
        self.u_row, self.p_row = self.state.flatten(u0), self.parameters.flatten(p)
        inputs = [Input("u", self.state, self.u_row), Input("p", self.parameters, self.p_row)]
        time = Input("t", TIME, np.array(tspan[:1], float), span=tspan)
        self.outputs, self.frozen = ode_outputs(f, [*inputs, time])
        self.nodes = nodes.ordered(self.outputs["rhs"])

    def __call__(self, u, t=0.0, p=None, hold=None):
        inputs = {"u": u, "p": self.p_row if p is None else p, "t": t, "direction": 1}
        return evaluate(self.outputs["rhs"], inputs | {"hold": t if hold is None else hold})

    def python(self, u, t=0.0):
        """The Python function on a flat state."""
        return flat_function(self.f, self.u0, self.p)(t, np.asarray(u, float))

    def stops(self, p=None):
        """The times that a driver would stop at, strictly inside the span."""
        (t, end), found = self.tspan, []
        direction = np.sign(end - t)
        inputs = {"p": self.p_row if p is None else p, "direction": direction}
        while "next_stop" in self.outputs:
            (stop,) = evaluate(self.outputs["next_stop"], inputs | {"t": t})
            assert direction * stop > direction * t
            if direction * stop >= direction * end:
                break
            found.append(t := stop)
        return found

    def assert_agrees(self, count=12, spread=0.5):
        """With Python, at states around u0 and times across the span."""
        rng, compared = np.random.default_rng(1), 0
        for _ in range(count):
            u = self.u_row * (1 + spread * rng.normal(size=self.u_row.shape))
            u += 0.2 * spread * rng.normal(size=u.shape)
            t = rng.uniform(*sorted(self.tspan))
            try:
                with np.errstate(all="ignore"):
                    expected = self.python(u, t)
            except (ValueError, IndexError):
                assert np.isnan(self(u, t)).any()
                continue
            scale = np.abs(np.nan_to_num(expected, posinf=0, neginf=0)).max()
            np.testing.assert_allclose(self(u, t), expected, rtol=1e-9, atol=1e-11 * scale)
            compared += np.isfinite(expected).all()
        assert compared >= count // 4


def flat_function(f, u0, p):
    """f as SciPy wants it: of the time and a flat real state."""
    state, in_place = state_structure(u0), Signature.of(f).in_place

    def flat(t, y):
        u = state.unflatten(y.copy())
        if not in_place:
            return state.flatten(f(u, p, t))
        du = np.zeros_like(y)
        f(result := state.unflatten(du), u, p, t)
        return state.flatten(result)

    return flat
