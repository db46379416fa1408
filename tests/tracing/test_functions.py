"""Each library function against itself on plain numbers."""

import cmath
import math

import numpy as np
import pytest
import scipy
from scipy import integrate, interpolate, optimize, special
from scipy.spatial.transform import Rotation

from bridge.graph.evaluate import evaluate
from bridge.structure import state_structure
from bridge.tracing import Input, trace

rng = np.random.default_rng(0)
GRID, HEIGHTS = np.array([-3, -1, -0.2, 0.5, 1.1, 3]), rng.normal(size=(6, 6))
NAMES = {
    "kinds": ("linear", "nearest", "previous", "next", "zero", "quadratic"),
    **{"np": np, "math": math, "cmath": cmath, "scipy": scipy, "sp": special, "ip": interpolate},
    **{"grid": GRID, "table": HEIGHTS, "row": HEIGHTS[0], "wide": rng.normal(size=(90, 6))},
}
NAMES |= {"fine": np.arange(-20, 21) / 16, "op": optimize, "quad": integrate.quad}
NAMES |= {"R": Rotation, "turn": Rotation.from_rotvec([0.3, -1, 2])}
NAMES["surface"] = interpolate.RectBivariateSpline(GRID, GRID, HEIGHTS, ky=2)

# u has six entries; x, y and z are its first three, m is 2 by 2, and c is complex.
EXPRESSIONS = """
np.sin(u) + np.arcsin(u) + np.arccosh(u) + np.cbrt(u) + np.log2(u) + np.log10(u) + np.exp2(u)
np.arctan2(u, x), np.hypot(u, y), np.copysign(u, z), np.fmod(u, y), np.logaddexp(u, x)
np.fmax(np.sqrt(u), x), np.fmin(x, np.sqrt(u)), np.maximum(np.sqrt(u), 0.5)
np.minimum(x, np.log(u))
np.heaviside(u, 0.5), np.sign(u), np.signbit(u), np.sinc(u), np.deg2rad(u), np.square(u)
np.floor(u), np.ceil(u), np.trunc(u), np.rint(u), np.round(u, 1), np.round(100 * u, -1)
np.divmod(u, y), np.modf(u), divmod(x, 0.3), u % y, u // y, 2**u, u**-2, abs(u) ** y
np.isnan(np.log(u)), np.isfinite(1 / (u - x)), np.nan_to_num(np.sqrt(u)), np.isclose(u, x)
(x > 0) + (y > 0), (float(x) > 0) + (float(y) > 0), (u > 0).sum(), (u > 0) ^ (u > y), (u > 0) * u
np.diff(u > 0), (u > 0) @ (u > y), (table > 0) @ (u > 1), np.add(u > 0, u > y, dtype=float)
np.pad(u > 0, 1) + np.pad(u > y, 1), np.add(*np.array([x > 0, y > 0, z])[:2])
np.add(*np.stack([u > 0, u > y, u])[:2]), np.zeros_like(np.array([0, 0, x])[:2])
np.isclose(u, np.inf), math.isclose(x, math.inf), np.sum(u[u > 0], where=u[u > 0] > 1)
scipy.stats.norm.cdf(x, scale=z), scipy.stats.norm.logpdf(50 * u, y, z)
scipy.stats.lognorm.logpdf(u, 0.3, scale=y), scipy.stats.gamma(2.5).logpdf(u)
scipy.stats.poisson.logpmf([0, 1, 2, 7, -1, 0.5], mu=u), scipy.stats.nbinom.logpmf(3, 4 + x, u)
np.cov(u), np.cov(u, row, ddof=0), np.cov(u.reshape(3, 2), rowvar=False)
np.cov(c * u, u, bias=True)
scipy.stats.binom.pmf(2, 5, u), np.interp(u, grid, [1, 2, 3, np.nan, 1, 0])
np.interp(np.round(u), [-1, 0, 1, 1, 2], [1, 2, np.nan, 3, 4])
np.corrcoef(u, row), np.corrcoef(u.reshape(2, 3)), np.corrcoef(u.reshape(3, 2), rowvar=False)
np.logical_and(u > x, u < y), np.logical_or.reduce(u > 1), np.logical_not(u > 0), (u > x) @ (u * u)
math.log(abs(x), 3), math.hypot(x, y, z), math.dist(u[:2], u[2:4]), math.fsum(u), math.prod(u)
math.gamma(x), math.lgamma(y), math.erfc(z), math.remainder(x, y), math.copysign(2, x), pow(x, 3)
math.floor(x), math.ceil(y), round(z), round(x, 2), int(3 * x), math.isclose(x, y, rel_tol=0.5)
np.exp(c), np.log(c), np.sqrt(c), np.sin(c), np.cos(c), np.tan(c), np.sinh(c), np.cosh(c)
np.tanh(c)
c**3, c**-2, c**0.3, 2**c, x / c, c / (1 - 2j), abs(c), np.angle(c), c.conjugate(), cmath.rect(x, y)
cmath.sqrt(x), cmath.polar(c), np.real(c * u), (c * u).imag, np.vdot(c * u, u)
np.linalg.norm(c * u)
u.sum(), u.prod(), u.mean(), u.std(), u.var(ddof=1), u.max(), np.min([x, y, 0]), np.ptp(u)
m.sum(0), m.max(axis=1, keepdims=True), m.cumsum(1), np.cumprod(m), np.average(m, 0, [1, 3])
np.sort(u), np.argsort(u), u[np.argsort(u)], np.argmin(m, 1), np.median(u), np.maximum.accumulate(u)
u[u > 0].sum(), np.sum(u[u > 0] ** 2 * row[u > 0]), len(u[u > x]), m[m[:, 0] > 0].sum(axis=0)
np.sum(u, where=u > 0), np.divide(x, u, out=np.zeros(6), where=u > 0), np.nansum(np.log(u))
table[int(x) % 6], table[:, int(y) % 6], table[int(x) % 6, -1 - int(abs(z))], u[(u > 0).astype(int)]
[(1, x), (y, 2)][int(z > 0)], np.take(row, (2 * u).astype(int), mode="clip"), (x, y)[bool(z > 0)]
np.vstack([u, u]).T, np.tile(m, 2), np.repeat(u, 2), np.flip(m, 0), np.block([[m, m]])
np.c_[u, row]
np.insert(u, 1, x), np.delete(u, 2), np.append(row, x), np.hstack([x, row]), np.stack([x, 1.0])
np.pad(u, 2, constant_values=(x, 1)), np.pad(m, 1, "wrap"), np.ediff1d(u), np.diff(u, 2), np.triu(m)
np.full(3, x), np.full_like(row, x), np.linspace(x, y, 4), np.meshgrid(u[:2], u[2:])
np.atleast_1d(x)
np.fromiter((v * v for v in u), float), np.apply_along_axis(lambda r: max(r), 0, m), np.diag(u[:2])
np.array([x, 2], dtype=np.float64), np.float64(x), np.array(x), np.ones_like(x)
np.asarray([[x], [y]])
wide @ u, u @ wide.T, wide @ (c * u), row.dot(u), np.inner(m, m), np.outer(u, row), np.kron(m, m)
np.tensordot(table, u, 1), np.stack([m, m.T]) @ m, np.trace(m), np.cross(u[:3], [x, 1, 0])
np.linalg.solve(table + np.diag(u), u), np.linalg.solve(table, u), np.linalg.inv(m + 1j * np.eye(2))
np.linalg.det(table[:4, :4] * u[:4]), np.linalg.matrix_power(m, 3)
np.linalg.pinv(table[:2] * u), np.linalg.pinv(m), scipy.linalg.pinv(table[:, :3] + x)
np.linalg.lstsq(table[:, :3] + x, u)[0], scipy.linalg.lstsq(np.ones((6, 2)), u)[0]
np.linalg.cholesky(m @ m.T + 1e-2 * np.eye(2))
np.linalg.norm(u, 1), np.linalg.norm(u, np.inf), np.linalg.norm([x, y]), np.linalg.norm(m, axis=0)
np.convolve(u, [1, -2, 1], "same"), np.gradient(u, grid), np.gradient(m, x, axis=1)
np.trapezoid(u, grid)
np.correlate(c * u, c * u[:2]), (0 * c) ** np.floor(abs(x)), np.max(np.where(grid <= x + 3))
np.count_nonzero([x > 0, y > 0]), np.nanmean([x, np.sqrt(y)]), np.nan_to_num([x, np.sqrt(y)])
np.array_equal([x > 0], [y > 0]), np.iscomplex(np.sqrt(u + 0j)), [x, y, z].index(max(x, y, z))
np.fft.ifft(np.fft.fft(c * u) * row), scipy.integrate.cumulative_trapezoid(u, grid, initial=0)
scipy.ndimage.convolve1d(u, [1, 2, 3], mode="constant", cval=2), scipy.signal.convolve2d(m, table)
scipy.sparse.linalg.spsolve(scipy.sparse.csc_array(table), u)
scipy.sparse.linalg.splu(scipy.sparse.csc_array(table)).solve(u)
np.polyval(u, x), np.polynomial.Polynomial(row)(u), np.polynomial.legendre.legval(x, row)
np.poly1d(row)(u)
sp.erfcx(4 * u), sp.psi(u), sp.beta(u, y), sp.rgamma(u), sp.logit(u), sp.log_expit(u), sp.ndtr(u)
sp.xlogy(u, y), sp.entr(u), sp.factorial(u), sp.softmax(m, axis=1)
sp.lambertw(np.exp(5 * u) - 0.36).real
sp.j0(20 * u), sp.j1(20 * u), sp.jv(3, 20 * u), sp.i0e(15 * u), sp.i1(u), sp.ive(2, 15 * u)
np.i0(u)
sp.eval_legendre(4, u), sp.eval_hermite(3, u), sp.eval_chebyt(5, u), sp.eval_laguerre(2, u)
scipy.stats.norm.pdf(u, 1, 2), scipy.stats.norm(0.5).cdf(x), scipy.signal.sawtooth(5 * u, 0.3)
np.interp(3 * u, grid, row), np.interp(3 * x, grid, u, left=y, right=7)
np.interp(u, [0, 0, 1], [1, 2, 3])
sp.gammainc(np.exp(abs(u)), 9 * x * x), sp.gammaincc(40, 40 + 9 * u), scipy.stats.expon.sf(u)
scipy.stats.gamma.pdf(u, 2.5, scale=1.5), scipy.stats.lognorm(0.4).pdf(u)
scipy.stats.uniform.cdf(u), scipy.stats.logistic.cdf(u)
np.percentile(u, 30), np.nanmean(np.log(u + 1)), np.isin(np.floor(u), [0, 2])
scipy.spatial.distance.squareform(scipy.spatial.distance.pdist(u.reshape(3, 2)))
row[grid <= x][-1], np.where(grid > y)[0][0], [v * v for v in grid if v > -3 + abs(z) / 9][1]
scipy.sparse.diags([x, u, 1], [-1, 0, 2], (6, 6)) * u, scipy.sparse.diags_array(u) @ table
scipy.sparse.csr_array((u[:3], ([0, 1, 1], [1, 0, 0]))) @ m, (x * scipy.sparse.eye(2)).toarray()
np.asarray(np.matrix(table) * u[:, None] + x), (np.matrix(m).I * np.matrix([x, y]).T)[1, 0]
np.searchsorted(grid, u), np.digitize(u, grid), grid.searchsorted(x, side="right")
[ip.interp1d(grid, table, k, bounds_error=False)(2 * u) for k in kinds]
[ip.interp1d(grid, row, k, fill_value="extrapolate")(3 * u) for k in kinds]
ip.CubicSpline(grid, table, axis=1, extrapolate=False)(2 * u)
ip.CubicSpline(grid, row, extrapolate="periodic")(4 * x)
ip.splev(3 * u, ip.splrep(grid, row), ext=3)
ip.InterpolatedUnivariateSpline(grid, row, ext="zeros")(3 * x, 1)
ip.RegularGridInterpolator((grid, grid), table, bounds_error=False)((x, y))
ip.interp1d(grid, u)(0.3)
np.einsum("ij,k,jk->i", table, u, table * u), np.einsum("i,i,ij,k->kj", u[:1], u, table, row)
np.argmin(abs(fine - x)), abs(y - fine).argmin(), np.argmax(abs(fine - x))
np.argmin(abs(x - fine**2)), fine[np.max(np.where(fine < abs(x)))], fine[fine < abs(y)][0]
[[f(k) for k in (fine < x, fine <= x, fine > x, fine >= x)] for f in (np.argmax, np.argmin, np.sum)]
fine[fine <= abs(x)][-2], len(fine[fine > x]), np.where(fine > -abs(x))[0][1]
[np.sum(k) for n in [np.round(x)] for k in (fine < n, fine <= n, fine > n, fine >= n)]
[ip.interp1d(grid, u, k, fill_value="extrapolate")(3 * u) for k in kinds]
[ip.interp1d(grid, u, k, bounds_error=False, fill_value=(x, y))(3 * z) for k in kinds]
ip.CubicSpline(grid, u, bc_type="natural")(grid / 2, 2), ip.make_interp_spline(grid, u, k=2)(x)
ip.RegularGridInterpolator((grid, grid), table, bounds_error=False, fill_value=None)([x, 3 * y])
[ip.interpn((grid, grid), table, (x, y), k) for k in ("nearest", "cubic")]
ip.RegularGridInterpolator((grid, grid), np.dstack([table, table.T]))(m)
surface(x, y), surface.ev(3 * u, y), surface(x, y, dx=2, dy=1, grid=False), surface(x, [0, 1])
ip.bisplev(x, y, (*surface.tck, *surface.degrees))
np.fft.rfft(u, 9), np.fft.irfft(c * u), np.fft.irfft(c * u, 7), scipy.fft.ifft(u, 4, norm="ortho")
np.fft.fft2(m * c), np.fft.irfft2(np.fft.rfftn(table * u)[1:]), np.fft.fft(table * x, axis=0)
scipy.fftpack.diff(u), scipy.fftpack.diff(u, 2, period=3), scipy.fftpack.diff(c * u[1:], -1)
scipy.fft.dct(u), scipy.integrate.simpson(u, dx=0.5), scipy.integrate.simpson(y=u, x=grid)
(x * wide + 1j * wide[::-1] / y) @ u, u @ (wide.T - x * y * wide.T**2), np.sin(x * wide) @ (c * u)
(1j * wide + 1) @ (table * c), (table * u * c) @ wide.T, (wide * c) @ (table * u * c)
np.einsum("ij,kj->ki", wide, table * u), np.einsum("ij,j", table, u), np.einsum("i,i->i", u, u)
np.linalg.qr(table[:4, :3] * u[:3]), np.linalg.qr(np.triu(m), "r")
scipy.linalg.qr(table[:3, :2] + x)
[sp.jv(v, 20 * abs(x)) for v in (-1, 0.5, -2.5, 7)], sp.jn(5, 9 * y), sp.spherical_jn(2, z)
sp.y0(20 * abs(x)), sp.yn(3, 20 * abs(y)), sp.yv(-1.3, abs(z)), sp.spherical_yn(1, z), sp.jvp(1, u)
sp.k0(x), sp.k1e(y**6), sp.kn(2, abs(z)), sp.kv(9.5, 9 * x), sp.iv(-0.5, u), sp.ive(7, 50 * u)
sp.ellipk(u), sp.ellipe(u), sp.ellipkinc(4 * u, np.sin(x)), sp.ellipeinc(4 * u, np.sin(x))
sp.ellipj(5 * u, np.sin(x) ** 2), sp.ellipkm1(u**20)
R.from_quat(u[:4]).as_matrix(), R.from_rotvec(u[:3]).apply(table[:, :3]), R.from_mrp(u[3:]).as_mrp()
[R.from_quat(u[:4]).as_euler(k) for k in ("xyz", "ZYX", "zxz", "XYX", "yxz", "YZX")]
(R.from_euler("ZYX", u[:3]) * R.from_euler("x", 30 * y, True).inv()).as_quat(scalar_first=True)
(turn * R.from_euler("xzx", u[3:]) * turn).as_rotvec(), turn.apply(u[:3], inverse=True)
R.from_matrix(R.from_rotvec(u[:3]).as_matrix()).as_quat(), R.from_quat(u[2:]).magnitude()
op.brentq(lambda w: w + w**3 - x, -9, 9), op.bisect(lambda w, a: np.exp(-w) - a, 20, -5, (y * y,))
op.newton(lambda w: w - 0.5 * np.sin(w) - x, x)
op.fsolve(lambda w: w * w - 1 - x * x, 1, xtol=1e-12)
op.root(lambda w: [w[0] + w[1] ** 3 - x, w[1] - w[0] + y], [0, 0], tol=1e-12).x
op.root_scalar(lambda w: np.tanh(w) + w - x, bracket=[-9, 9]).root
op.fixed_point(lambda w: x + np.cos(w) / 2, 0)
quad(lambda w: np.exp(-w * w * y * y), x, 3)[0]
quad(lambda w: np.exp(x - w * w), -np.inf, np.inf)[0]
quad(lambda w: np.cos(x * w) / np.sqrt(w), 0, 2)[0]
quad(lambda w: abs(w - x), -4, 4, points=[x])[0]
quad(lambda v: quad(lambda w: v * w, 0, x)[0], y, 0)[0], quad(np.exp, -np.inf, x)[0]
"""


def flat(value):
    if isinstance(value, list | tuple):
        return [number for part in value for number in flat(part)]
    entries = np.ravel(value)
    return [part * 1.0 for x in entries for part in (x.real, x.imag)]


@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::PendingDeprecationWarning")
@pytest.mark.parametrize("expression", EXPRESSIONS.strip().splitlines())
def test_a_traced_function_means_what_the_real_one_does(expression):
    source = f"lambda u, x, y, z, m, c: ({expression})"
    inner = eval(source, dict(NAMES))

    def function(u):
        return np.array(flat(inner(u, *u[:3], u[2:].reshape(2, 2), u[0] + 1j * u[1])))

    points = np.random.default_rng(1).normal(size=(12, 6))
    traced = trace(function, [Input("u", state_structure(points[0]), points[0])], "f")
    expected, got = np.array([function(u) for u in points]), evaluate(traced.nodes, {"u": points})
    np.testing.assert_allclose(got, expected, rtol=1e-9, atol=1e-11)


def test_remainders_and_powers_keep_numpys_meaning_at_the_edges():
    edges = [0.0, -0.0, 1.0, -1.0, 2.5, -2.5, 0.5, -3.0, np.inf, np.nan]
    points = np.array([(a, b) for a in edges for b in edges])

    def function(u, power=lambda a, b: a**b):
        a, b = u
        rest = [np.round(a), np.maximum(a, b), max(a, b), np.sign(a)]
        return [a % b, a // b, power(a, b), a / b, *rest]

    traced = trace(function, [Input("u", state_structure([1, 2]), np.array([1.0, 2.0]))], "f")
    with np.errstate(all="ignore"):
        # With AVX-512, NumPy's ufunc and its scalars' ** differ in the last bit.
        expected = [function(u, np.power) for u in points]
    np.testing.assert_array_equal(evaluate(traced.nodes, {"u": points}), expected)
