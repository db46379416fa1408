"""The noise of an SDE, as outputs of the Model."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from bridge.engines.interface import Noise
from bridge.errors import BridgeTypeError, BridgeValueError, describe
from bridge.graph.nodes import Node
from bridge.graph.switches import hold_switches, sooner
from bridge.problems.callbacks import Function
from bridge.problems.problems import Definition, WienerProcess
from bridge.solving.affect import returning
from bridge.structure import Structure, state_structure
from bridge.tracing import Input, is_in_place, trace


def noise_of(definition: Definition, state: Structure) -> Noise:
    process, prototype = definition.noise, definition.noise_rate_prototype
    if not isinstance(process, WienerProcess | None):
        raise BridgeTypeError(f"noise must be a de.WienerProcess; got {describe(process)}.")
    if prototype is not None:
        shape = np.shape(prototype)
        if len(shape) != 2 or shape[:1] != (state.shape or (1,)) or not shape[1]:
            raise BridgeValueError(
                "noise_rate_prototype must have a row for each entry of a vector u0 and a column "
                f"for each Wiener process; got shape {shape} for u0 of shape {state.shape}."
            )
        noise = Noise("general", shape[1])
    elif process and not np.ndim(process.W0):
        return Noise("scalar", 1)
    else:
        noise = Noise("diagonal", state.size)
    if any(leaf.complex for leaf in state.leaves):
        raise BridgeValueError(
            "A complex u0 takes only scalar noise, noise=de.WienerProcess(0.0, 0.0). For more, "
            "split u0 into its real and imaginary parts."
        )
    if process and np.size(process.W0) != noise.processes:
        raise BridgeValueError(
            f"noise must have {noise.processes} Wiener processes; got {np.size(process.W0)}."
        )
    return noise


def noise_outputs(
    g: Function, noise: Noise, inputs: Sequence[Input], next_stop: Sequence[Node]
) -> tuple[dict[str, Sequence[Node]], dict[int, float]]:
    """`next_stop` is that of f, if it has one."""
    state = inputs[0].structure
    if noise.kind == "general":
        state = state_structure(np.zeros((state.size, noise.processes)), "noise_rate_prototype")
    # Entries that g leaves alone are zero, as in SciML.
    traced = trace(returning(g, state) if is_in_place(g) else g, inputs, "g", like=state, origin=g)
    held, own = hold_switches(traced.nodes)
    outputs: dict[str, Sequence[Node]] = {"noise": held}
    if own is not None:
        outputs["next_stop"] = [sooner([*next_stop, own])]
    return outputs, traced.frozen
