"""The methods, a file each, by SciML's names."""

from bridge.engines.builtin.methods.base import Method
from bridge.engines.builtin.methods.bdf import BDF
from bridge.engines.builtin.methods.dp5 import DP5
from bridge.engines.builtin.methods.em import EM
from bridge.engines.builtin.methods.rk4 import RK4
from bridge.engines.builtin.methods.rodas4 import Rodas4
from bridge.engines.builtin.methods.rodas5 import Rodas5
from bridge.engines.builtin.methods.rodas5p import Rodas5P
from bridge.engines.builtin.methods.rosenbrock23 import Rosenbrock23
from bridge.engines.builtin.methods.siea import SIEA
from bridge.engines.builtin.methods.sriw1 import SRIW1
from bridge.engines.builtin.methods.ssa import SSAStepper
from bridge.engines.builtin.methods.switching import Switching
from bridge.engines.builtin.methods.symplectic import KahanLi8, VelocityVerlet
from bridge.engines.builtin.methods.tau_leaping import SimpleExplicitTauLeaping, SimpleTauLeaping
from bridge.engines.builtin.methods.tsit5 import Tsit5
from bridge.engines.builtin.methods.vern7 import Vern7
from bridge.engines.builtin.methods.vern9 import Vern9

NAMED: dict[str, type[Method]] = {
    method.__name__: method
    for method in (
        Tsit5,
        DP5,
        RK4,
        Vern7,
        Vern9,
        Rosenbrock23,
        Rodas4,
        Rodas5,
        Rodas5P,
        BDF,
        VelocityVerlet,
        KahanLi8,
        EM,
        SIEA,
        SRIW1,
        SSAStepper,
        SimpleTauLeaping,
        SimpleExplicitTauLeaping,
    )
}
METHODS: dict[str, type[Method]] = NAMED | {"Switching": Switching}
