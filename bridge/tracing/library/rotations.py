"""SciPy's Rotation, for one rotation at a time."""

from __future__ import annotations

import importlib
import math
from functools import reduce
from operator import mul

import numpy as np

from bridge.tracing.library.registry import FUNCTIONS
from bridge.tracing.refusals import unsupported
from bridge.tracing.values import Numeric, Value
from bridge.tracing.values.arrays import as_array, concrete, is_constant, objects
from bridge.tracing.values.scalars import ArrayLike, Traced, where


def _shaped(value: ArrayLike, *shape: int) -> Numeric:
    if objects(value).shape != shape:
        raise NotImplementedError
    return as_array(value) * 1.0


class Rotation(Traced):
    """A unit quaternion, with its scalar part last."""

    __array_ufunc__ = None  # type: ignore[assignment]
    single = True

    def __init__(self, quaternion: ArrayLike) -> None:
        self._q = _shaped(quaternion, 4)

    @classmethod
    def of(cls, other: Value) -> Rotation:
        return other if type(other) is cls else cls(other.as_quat())

    def __getattr__(self, name: str) -> Value:
        if name.startswith("_"):
            raise AttributeError(name)
        if not is_constant(self._q):
            raise unsupported(f"Rotation.{name}")
        theirs = importlib.import_module("scipy.spatial.transform").Rotation
        return getattr(theirs.from_quat(concrete(self._q, name)), name)

    @classmethod
    def from_quat(cls, quat: ArrayLike, *, scalar_first: bool = False) -> Rotation:
        q = np.roll(_shaped(quat, 4), -scalar_first)
        return cls(q / np.linalg.norm(q))

    @classmethod
    def from_rotvec(cls, rotvec: ArrayLike, degrees: bool = False) -> Rotation:
        half = _shaped(rotvec, 3) * (math.pi / 360 if degrees else 0.5)
        angle = np.linalg.norm(half)
        return cls([*half * where(angle == 0, 1.0, np.sin(angle) / angle), np.cos(angle)])

    @classmethod
    def from_mrp(cls, mrp: ArrayLike) -> Rotation:
        mrp = _shaped(mrp, 3)
        return cls(as_array([*2 * mrp, 1 - mrp @ mrp]) / (1 + mrp @ mrp))

    @classmethod
    def from_euler(cls, seq: str, angles: ArrayLike, degrees: bool = False) -> Rotation:
        halves = _shaped(np.atleast_1d(objects(angles)), len(seq)) * (
            math.pi / 360 if degrees else 0.5
        )
        turns = [
            cls([*(np.sin(half) if x == axis else 0.0 for x in "xyz"), np.cos(half)])
            for axis, half in zip(seq.lower(), halves, strict=True)
        ]
        return reduce(mul, turns if seq.isupper() else turns[::-1])

    @classmethod
    def from_matrix(cls, matrix: ArrayLike) -> Rotation:
        """Of the nearest orthogonal matrix, which Newton's iteration finds."""
        m = _shaped(matrix, 3, 3)
        for _ in range(7):
            cofactors = np.cross(np.roll(m, -1, 0), np.roll(m, -2, 0))
            m = (m + cofactors / (m[0] @ cofactors[0])) / 2
        twist, trace = [m[2, 1] - m[1, 2], m[0, 2] - m[2, 0], m[1, 0] - m[0, 1]], np.trace(m)
        # Each row is a multiple of the quaternion, and the one with the largest diagonal is sound.
        rows = np.vstack([np.c_[m + m.T + (1 - trace) * np.eye(3), twist], [*twist, 1 + trace]])
        return cls.from_quat(as_array(rows)[np.argmax(np.diagonal(rows))])

    def __mul__(self, other: Value) -> Rotation:
        (*u, a), (*v, b) = self._q, Rotation.of(other)._q
        u, v = as_array(u), as_array(v)
        return Rotation([*(a * v + b * u + np.cross(u, v)), a * b - u @ v])

    def __rmul__(self, other: Value) -> Rotation:
        return Rotation.of(other) * self

    def inv(self) -> Rotation:
        return Rotation(self._q * np.array([-1, -1, -1, 1]))

    def as_quat(self, canonical: bool = False, *, scalar_first: bool = False) -> Numeric:
        sign = where(self._q[3] < 0, -1.0, 1.0) if canonical else 1.0
        return np.roll(self._q * sign, int(scalar_first))

    def as_matrix(self) -> Numeric:
        x, y, z, w = self._q
        v, skew = self._q[:3], as_array([[0, -z, y], [z, 0, -x], [-y, x, 0]])
        return np.diag(as_array([w * w - v @ v] * 3)) + 2 * (np.outer(v, v) + w * skew)

    def apply(self, vectors: ArrayLike, inverse: bool = False) -> Numeric:
        return as_array(vectors) @ (self.as_matrix() if inverse else self.as_matrix().T)

    def magnitude(self) -> Numeric:
        return 2 * np.arctan2(np.linalg.norm(self._q[:3]), abs(self._q[3]))

    def as_rotvec(self, degrees: bool = False) -> Numeric:
        v, sine = self.as_quat(canonical=True)[:3], np.linalg.norm(self._q[:3])
        return v * where(sine == 0, 2.0, self.magnitude() / sine) * (180 / math.pi) ** degrees

    def as_mrp(self) -> Numeric:
        q = self.as_quat(canonical=True)
        return q[:3] / (1 + q[3])

    def as_euler(self, seq: str, degrees: bool = False) -> Numeric:
        """At gimbal lock the third angle is 0."""
        m = self.as_matrix() if seq.isupper() else self.as_matrix().T
        i, j, last = map("xyz".index, seq.lower())
        k = 3 - i - j
        # The angles of turns about fixed axes are those of the inverse about its own, negated.
        s = (1 if (j - i) % 3 == 1 else -1) * (1 if seq.isupper() else -1)
        if last == i:
            gap = np.hypot(m[i, j], m[i, k])
            first, third = np.arctan2(m[j, i], -s * m[k, i]), np.arctan2(m[i, j], s * m[i, k])
            second = np.arctan2(gap, m[i, i])
        else:
            gap = np.hypot(m[i, i], m[i, j])
            first, third = np.arctan2(-s * m[j, k], m[k, k]), np.arctan2(-s * m[i, j], m[i, i])
            second = np.arctan2(s * m[i, k], gap)
        locked = [np.arctan2(s * m[k, j], m[j, j]), second, 0.0]
        return np.where(gap < 1e-7, locked, [first, second, third]) * (180 / math.pi) ** degrees


_NAME = "scipy.spatial.transform"
for _form in ("quat", "rotvec", "mrp", "euler", "matrix"):
    FUNCTIONS[f"{_NAME}.from_{_form}"] = getattr(Rotation, f"from_{_form}")
FUNCTIONS[f"{_NAME}.Rotation"] = Rotation.from_quat
FUNCTIONS[f"{_NAME}.Rotation.apply"] = lambda self, *args, **more: Rotation.of(self).apply(
    *args, **more
)
