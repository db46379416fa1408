# The workloads of workloads.py in plain Julia, on DiffEqGPU's own CPU kernel.

module Peer

# The project names only BridgeEngine, so the packages are reached through it.
using BridgeEngine: DiffEqGPU, MVector, SciMLBase, SVector
using .SciMLBase: ODEProblem
using Base.CoreLogging: NullLogger, with_logger

lorenz(u, p, t) = SVector(p[1] * (u[2] - u[1]), u[1] * (p[2] - u[3]) - u[2], u[1] * u[2] - p[3] * u[3])

function hodgkin_huxley(u, p, t)
    v, a, h, n = u
    gate(x, opening, closing) = opening * (1 - x) - closing * x
    return SVector(
        p[1] - (120 * a^3 * h * (v - 50) + 36 * (n^2)^2 * (v + 77) + 0.3 * (v + 54.4)),
        gate(a, 0.1 * (v + 40) / (1 - exp(-0.1 * (v + 40))), 4 * exp(-(v + 65) / 18)),
        gate(h, 0.07 * exp(-0.05 * (v + 65)), 1 / (1 + exp(-0.1 * (v + 35)))),
        gate(n, 0.01 * (v + 55) / (1 - exp(-0.1 * (v + 55))), 0.125 * exp(-0.0125 * (v + 65))),
    )
end

van_der_pol(u, p, t) = SVector(u[2], p[1] * (1 - u[1]^2) * u[2] - u[1])

function robertson(u, p, t)
    slow, fast, back = p[1] * u[1], 3e7 * u[2]^2, 1e4 * u[2] * u[3]
    return SVector(back - slow, slow - back - fast, fast)
end

function pleiades(u, p, t)
    du = zero(MVector{28, eltype(u)})
    @inbounds for k in 1:14
        du[k] = u[14 + k]
    end
    @inbounds for i in 1:7, j in 1:(i - 1)
        dx, dy = u[j] - u[i], u[7 + j] - u[7 + i]
        square = dx^2 + dy^2
        pull = p[1] / (square * sqrt(square))
        du[14 + i] += j * pull * dx
        du[21 + i] += j * pull * dy
        du[14 + j] -= i * pull * dx
        du[21 + j] -= i * pull * dy
    end
    return SVector(du)
end

"The sweep as a function of the two tolerances. It gives an array of (state, time, trajectory)."
function sweep(model, method, u0, rows, stop, saves)
    T = eltype(rows)
    start, ps = SVector{length(u0), T}(u0), Array(rows)
    base = ODEProblem{false}(getfield(Peer, Symbol(model)), start, (zero(T), T(stop)), SVector{size(ps, 1), T}(ps[:, 1]))
    alg = getfield(DiffEqGPU, Symbol(method))()
    saveat = saves > 0 ? collect(range(zero(T), T(stop), saves)) : nothing
    return (reltol, abstol) -> run(base, alg, ps, saveat, T(reltol), T(abstol))
end

# The lower-level interface is the fastest that DiffEqGPU has: it makes no solution objects.
function run(base, alg, ps, saveat, reltol::T, abstol) where {T}
    probs = map(vec(reinterpret(typeof(base.p), ps))) do p
        SciMLBase.ImmutableODEProblem{false}(base.f, base.u0, base.tspan, p)
    end
    _, us = with_logger(NullLogger()) do
        DiffEqGPU.vectorized_asolve(probs, base, alg; dt = T(0.01), saveat, reltol, abstol)
    end
    return reinterpret(reshape, T, us)
end

seconds(solve, tolerance) = @elapsed solve(tolerance, tolerance)

end
