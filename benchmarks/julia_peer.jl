# A workload in plain Julia, on DiffEqGPU's own CPU kernel.

module Peer

# The project names only BridgeEngine, so the packages are reached through it.
using BridgeEngine: DiffEqGPU, SciMLBase, SVector
using .SciMLBase: ODEProblem
using Base.CoreLogging: NullLogger, with_logger

define(text) = (Core.eval(Peer, Meta.parse(text)); nothing)

"The sweep as a function of the two tolerances. It gives an array of (state, time, trajectory)."
function sweep(name, method, u0, rows, stop, saves, dose, steps, noise)
    T, f = eltype(rows), getglobal(Peer, Symbol(name))
    start, span, size_ = SVector{length(u0), T}(u0), (zero(T), T(stop)), T(noise)
    ps = collect(vec(reinterpret(SVector{size(rows, 1), T}, Array(rows))))
    base, alg = ODEProblem{false}(f, start, span, ps[1]), getfield(DiffEqGPU, Symbol(method))()
    saveat = saves > 0 ? collect(range(span..., saves)) : nothing
    solve = if noise > 0
        sde = SciMLBase.SDEProblem{false}(f, (u, p, t) -> size_ * u, start, span, ps[1])
        (tolerances...) -> noisy(sde, alg, ps, T(stop / steps))
    elseif dose > 0
        (tolerances...) -> dosed(base, alg, ps, saveat, T(dose), tolerances...)
    else
        (tolerances...) -> run(base, alg, Ref(start), span, ps, saveat, tolerances...)
    end
    return (reltol, abstol) -> reinterpret(reshape, T, with_logger(() -> solve(T(reltol), T(abstol)), NullLogger()))
end

# The lower-level interface is the fastest that DiffEqGPU has: it makes no solution objects.
function run(base, alg, u0s, span, ps, saveat, reltol::T, abstol) where {T}
    probs = ((u0, p) -> SciMLBase.ImmutableODEProblem{false}(base.f, u0, span, p)).(u0s, ps)
    like = ODEProblem{false}(base.f, base.u0, span, base.p)
    return DiffEqGPU.vectorized_asolve(probs, like, alg; dt = T(0.01), saveat, reltol, abstol)[2]
end

# From dose to dose, since the kernel loses its accuracy at `tstops`.
function dosed(base, alg, ps, times, dose, tolerances...)
    us = fill(base.u0, length(times), length(ps))
    for k in 2:length(times)
        starts = map(u -> Base.setindex(u, u[1] + dose * (k > 2), 1), us[k - 1, :])
        us[k, :] = run(base, alg, starts, (times[k - 1], times[k]), ps, nothing, tolerances...)[end, :]
    end
    return us
end

function noisy(base, alg, ps, dt)
    probs = [SciMLBase.SDEProblem{false}(base.f, base.u0, base.tspan, p; seed = rand(UInt64)) for p in ps]
    return DiffEqGPU.vectorized_solve(probs, base, alg; dt, save_everystep = false)[2]
end

seconds(solve, tolerance) = @elapsed solve(tolerance, tolerance)

end
