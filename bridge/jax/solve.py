"""bridge.jax.function."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NoReturn, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.experimental.buffer_callback import Buffer, buffer_callback

from bridge.engines.interface import Array, TracedProblem
from bridge.errors import BridgeTypeError, BridgeValueError, describe
from bridge.problems.algorithms import EnsembleAlgorithm
from bridge.problems.ensembles import EnsembleProblem
from bridge.problems.keywords import Keywords, takes_keywords
from bridge.problems.problems import Problem, remake, time_span
from bridge.solving.arguments import Method, read_arguments
from bridge.solving.solver import SolverCore
from bridge.structure.arrays import Structured
from bridge.structure.fields import Container, Field, Items, Keyed, Numbers

Slots = tuple[range, ...]  # of some vectors, numbered through u0 and then p
KEY = range(0)  # in place of slots, for the bits of a random key


@takes_keywords
def function(
    prob: Problem,
    alg: Method = None,
    ensemblealg: EnsembleAlgorithm | None = None,
    **keywords: Unpack[Keywords],
) -> Callable[..., Structured]:
    """`solve(u0=, p=, key=)`, for use under `jit`, `grad`, `jacfwd` and `vmap`.

    Parameters
    ----------
    prob, alg
        As in `de.solve`. With no `saveat`, the two end points are saved.
    ensemblealg
        Where the ensemble of a `vmap` runs.
    **keywords

    Returns
    -------
    callable
        It gives the saved states, (time, *state), or NaN if the solve fails. Its `u0` and `p`
        are laid out like the problem's own, which they default to. Noise is drawn from `key`.

    Examples
    --------
    >>> from bridge import de
    >>> solve = function(de.ODEProblem(lambda u, p, t: -p * u, 1.0, (0, 2), 1.0))
    >>> print(f"{jax.grad(lambda rate: solve(p=rate)[-1])(1.0):.3f}")
    -0.271
    """
    if not isinstance(prob, Problem):
        raise BridgeTypeError(
            "prob must be one problem, like de.ODEProblem(...), of which jax.vmap makes an "
            f"ensemble; got {describe(prob)}."
        )
    kept = _Function(prob, alg, ensemblealg, keywords)

    def solve(*, u0: Structured = None, p: Structured = None, key: Structured = None) -> Structured:
        nonlocal kept
        core = kept.solvers[()]
        if not core.unchanged() or _content(core.fitted(prob)) != _content(kept.base):
            new = _Function(prob, alg, ensemblealg, keywords)
            # Where only a trace can tell that nothing has changed, XLA need not compile again.
            same = not kept.could_tell and _content(new.base) == _content(kept.base)
            kept = kept if same and new.shape == kept.shape else new
        return kept.solve(u0, p, key)

    return solve


def _content(base: TracedProblem | None) -> object:
    return base and (base.model.content, base.u0.tobytes(), base.p.tobytes(), base.tspan)


def _in_order(saveat: Structured, span: tuple[float, float], p: Structured) -> Structured:
    times, onward = saveat(p) if callable(saveat) else saveat, np.sign(span[1] - span[0])
    if np.ndim(times) == 1 and (onward * np.diff(np.asarray(times, float)) < 0).any():
        raise BridgeValueError(
            "saveat must be in the order in which its times are reached, since the rows are; got "
            f"{describe(times)}. Sort it, and the data with it; or take `saveat, rows = "
            "np.unique(t, return_inverse=True)`, and then `solve(...)[rows]`."
        )
    return times


class _Function:
    def __init__(
        self, prob: Problem, alg: Method, where: EnsembleAlgorithm | None, keywords: Keywords
    ) -> None:
        self.prob, self.given = remake(prob), (alg, where)
        self.keywords = {**prob.kwargs, **keywords}
        for name in self.keywords.keys() & {"wrt", "keep", "store", "on_device", "trajectories"}:
            raise BridgeTypeError(f"bridge.jax.function does not take {name}.")
        if self.keywords.get("callback") and not self.keywords.get("observe"):
            # So that a terminating event gives the row that it gives with a Jacobian.
            self.keywords["observe"] = lambda u, p, t: u
        if callable(saveat := self.keywords.get("saveat")):
            self.keywords["saveat"] = partial(_in_order, saveat, time_span(prob.tspan))
        self.solvers: dict[Slots, SolverCore] = {}
        self.could_tell = False
        self.could_tell = self.solver(()).unchanged()
        study = self.solvers[()].study(EnsembleProblem(prob, u0=[prob.u0]))
        self.base, self.layout, request = study.plan.base, study.plan.layout, study.plan.request
        structures = self.base.state, self.base.parameters, self.layout.shown
        if any(leaf.complex for structure in structures for leaf in structure.leaves):
            raise BridgeTypeError("bridge.jax takes real numbers: split complex ones into parts.")
        if request.options.saving.ragged:
            raise BridgeValueError("JAX needs a fixed number of rows: use saveat.")
        self.shape = request.saves(study.pack(range(1))[2].grid), request.width
        self.steady = request.options.saving.steady
        if isinstance(study.plan.saveat, np.ndarray):
            _in_order(study.plan.saveat, self.base.tspan, None)
        rows = jax.custom_jvp(self.values, nondiff_argnums=(0,))
        rows.defjvp(self.with_tangent, symbolic_zeros=True)
        self.rows = jax.jit(rows, static_argnums=0)  # or each call would compile its own callback

    def solver(self, moving: Slots) -> SolverCore:
        if moving not in self.solvers:
            if self.could_tell and not self.solvers[()].unchanged():
                raise BridgeValueError(
                    "Something that the model reads has changed since jax.jit traced this solve. "
                    "Call jax.clear_caches(), or pass the value in p."
                )
            names = [*self.base.state.names, *self.base.parameters.names] if moving else []
            keywords = self.keywords | {"wrt": [names[k] for x in moving for k in x] or None}
            with jax.ensure_compile_time_eval():
                ensemble = EnsembleProblem(self.prob, u0=[self.prob.u0])
                arguments = read_arguments("bridge.jax.function", ensemble, *self.given, keywords)
                solver = SolverCore(self.prob, arguments, pinned=True)
                solver.compile(ensemble)
            self.solvers[moving] = solver
        return self.solvers[moving]

    def solve(self, u0: Structured, p: Structured, key: Structured) -> Structured:
        if key is None and self.base.noise and self.keywords.get("seed") is None:
            raise BridgeTypeError(
                "JAX may use one result for all equal calls, as in vmap or scan, so a random solve "
                "needs a key: solve(key=jax.random.key(0)). For replicates, map over "
                "jax.random.split(key, count)."
            )
        given = (self.base.state, u0, 0), (self.base.parameters, p, self.base.state.size)
        parts = {
            range(offset + field.start, offset + field.start + field.size): vector
            for structure, value, offset in given
            if value is not None
            for field, vector in _vectors(structure.root, value)
            if field.size
        }
        if key is not None and self.base.noise:
            parts[KEY] = jax.random.bits(key, (2,), "uint32")
        rows: Structured = self.rows(tuple(parts), *parts.values())
        rows = rows[0] if self.steady else rows
        keyed = isinstance(self.layout.shown.root, Keyed)
        return self.layout.unflatten(rows) if keyed else self.layout.view(rows)

    def values(self, slots: Slots, *vectors: jax.Array) -> jax.Array:
        return self.solved(slots, (), *vectors)[:, 0]

    def with_tangent(
        self, slots: Slots, vectors: Sequence[jax.Array], tangents: Sequence[jax.Array]
    ) -> tuple[jax.Array, jax.Array]:
        """The tangent is a product with the Jacobian, which JAX can transpose for `grad`."""
        pairs = zip(slots, tangents, strict=True)
        moving = {k: x for k, x in pairs if not isinstance(x, SymbolicZero)}
        last = jax.custom_jvp(partial(self.solved, slots, tuple(moving)))
        last.defjvp(_refuse_second)
        rows = last(*vectors)
        change = jnp.concatenate([jnp.zeros(0, rows.dtype), *moving.values()]).astype(rows.dtype)
        return rows[:, 0], jnp.einsum("tiw,i->tw", rows[:, 1:], change, precision="highest")

    def solved(self, slots: Slots, moving: Slots, *vectors: jax.Array) -> jax.Array:
        """(time, 1 + input, column): the values, and their derivatives by the moving slots."""
        solver, base, n = self.solver(moving), self.base, self.base.state.size
        shape = self.shape[0], 1 + sum(map(len, moving)), self.shape[1]
        dtype = jax.dtypes.canonicalize_dtype(base.dtype)

        def on_host(*given: Array) -> Array:
            leading = given[0].shape[:-1] if given else ()
            inputs = np.tile(np.concatenate([base.u0, base.p]), (math.prod(leading), 1))
            seed = None
            for place, vector in zip(slots, map(np.asarray, given), strict=True):
                if place == KEY:  # An ensemble has one seed, and noise of its own for each member.
                    text = vector.tobytes() + str(self.keywords.get("seed")).encode()
                    seed = int.from_bytes(hashlib.sha256(text).digest()[:7])
                else:
                    inputs[:, place.start : place.stop] = vector.reshape(-1, len(place))
            if not len(inputs):
                return np.empty((*leading, *shape), dtype)
            arrays = {"u0": inputs[:, :n]} | ({"p": inputs[:, n:]} if base.p.size else {})
            sol = solver.repeat(None, None, None, None, seed, arrays)
            if sol is None:
                ensemble = EnsembleProblem(self.prob, u0=arrays["u0"], p=arrays.get("p"))
                sol = solver.solve(ensemble, seed=seed, quiet=True)
            rows = np.array(sol._run.result.saved, dtype).reshape(len(inputs), *shape)
            # A row beyond a terminating event must not spoil a loss that does not read it.
            np.copyto(rows[:, :, 1:], 0, where=np.isnan(rows[:, :, :1]))
            rows[~sol._run.result.success] = np.nan
            return rows.reshape(*leading, *shape)

        def in_place(context: object, out: Buffer, *given: Buffer) -> None:
            np.asarray(out)[...] = on_host(*map(np.asarray, given))

        result = jax.ShapeDtypeStruct(shape, dtype)
        # `pure_callback` copies large inputs on the CPU's threads, which may all be waiting for it.
        if jax.default_backend() == "cpu":
            return buffer_callback(in_place, result, vmap_method="broadcast_all")(*vectors)
        return jax.pure_callback(on_host, result, *vectors, vmap_method="broadcast_all")


def _refuse_second(*given: object) -> NoReturn:
    raise BridgeTypeError("A solve has only first derivatives, and this needs a second one.")


def _vectors(field: Field, value: Structured) -> Iterator[tuple[Field, jax.Array]]:
    """The numbers of a value that is laid out like this field, part by part."""
    listed = isinstance(field, Items) and field.flat and isinstance(value, jax.Array)
    if isinstance(field, Numbers) or listed:
        array, shape = jnp.asarray(value), getattr(field, "shape", (field.size,))
        if array.shape != shape or jnp.iscomplexobj(array):
            raise BridgeValueError(
                f"{field.path} must be reals of shape {shape}; got {array.dtype} {array.shape}."
            )
        yield field, array.ravel().astype(float)
    elif isinstance(field, Container):
        for child, part in zip(field.children.values(), field.parts(value), strict=True):
            yield from _vectors(child, part)
    else:
        field.match(value, lambda *_: None)
