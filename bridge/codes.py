"""How a trajectory ended."""

from __future__ import annotations

from enum import EnumType, IntEnum


class _Plain(EnumType):
    """NumPy probes an operand's class and drops any exception, so Python code there loses Ctrl-C.

    Python 3.11 has such code, in `EnumType.__getattr__`.
    """

    __getattr__ = type.__getattribute__  # type: ignore[assignment]


class ReturnCode(IntEnum, metaclass=_Plain):
    """SciML's return codes. `sol.retcodes` holds their numbers, and compares equal to them."""

    Default = 0
    Success = 1
    Terminated = 2
    MaxIters = 3
    DtLessThanMin = 4
    Unstable = 5
    InitialFailure = 6
    ConvergenceFailure = 7
    Failure = 8
    FloatingPointLimit = 9
    NegativeLag = 10

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"ReturnCode.{self.name}"

    @property
    def successful(self) -> bool:
        return self in (ReturnCode.Success, ReturnCode.Terminated)

    @property
    def remedy(self) -> str:
        return _REMEDIES.get(self, "the solver gave up")


TERMINATED = int(ReturnCode.Terminated)  # the codes above it are failures
_REMEDIES = {
    ReturnCode.MaxIters: (
        "out of steps: raise maxiters, use a stiff method, or smooth a jump in f across which the "
        "state chatters"
    ),
    ReturnCode.DtLessThanMin: (
        "steps shrank to nothing, or events piled up: the solution may blow up or need Float64, "
        "and endless bounces need an effect that ends them"
    ),
    ReturnCode.Unstable: (
        "the state or its derivative became NaN or infinite, or a jump's rate negative: look for "
        "an overflow, a division by 0, or a root or logarithm of a negative number, which "
        "PositiveDomain() may prevent"
    ),
    ReturnCode.FloatingPointLimit: (
        "a component grew back after it had underflowed: solve for its logarithm instead"
    ),
    ReturnCode.NegativeLag: "f asked h for a time that had not yet come",
    ReturnCode.ConvergenceFailure: "the state never came to rest",
    ReturnCode.InitialFailure: "no state near u0 meets the algebraic equations",
}
