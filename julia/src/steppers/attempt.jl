# One attempt at a step with one of DiffEqGPU's integrators.
#
# Their `step!` retries inside a loop that accepts NaN, throws where the step gets small and only
# runs forwards. So each attempt gets a new integrator, which lives in registers, on a clock of its
# own that runs from 0 to 1, and with tolerances that note the error estimate and pass it.

"Stands for both tolerances in `error ./ (abstol .+ size * reltol)`."
mutable struct Probe{U}
    error::U
end

@inline Base.:*(::SVector, probe::Probe) = probe
@inline Base.broadcasted(::typeof(+), probe::Probe, ::Probe) = probe
@inline function Base.broadcasted(::typeof(/), error::SVector, probe::Probe)
    probe.error = error
    return zero(error)
end

"The field on a step's own clock. It has what DiffEqGPU reads from an `ODEFunction`."
struct Scaled{F, T, M}
    field::F
    t0::T
    t1::T
    mass_matrix::M
    misplaced::T   # a stage that is asked for at half of its time, or NaN
end

@inline mass_matrix(::Nothing, f, u, t) = I
@inline mass_matrix(mass::Static, f, u::SVector{N}, t) where {N} = SMatrix{N, N}(mass(u, inputs(f, t)))

# f may be undefined one ulp beyond the end of the span.
@inline clock(g::Scaled, θ) = ifelse(θ == 1, g.t1, g.t0 + ifelse(θ == g.misplaced, 2θ, θ) * (g.t1 - g.t0))
@inline (g::Scaled)(u, _, θ) = (g.t1 - g.t0) * g.field(u, clock(g, θ))

"""
A Jacobian, and the matrices that a method makes from it. Beyond three rows DiffEqGPU's solve throws
on a zero pivot, where ours gives NaN and so only rejects the step.
"""
struct Guarded{M}
    matrix::M
end

@inline Base.:*(a::Number, J::Guarded) = Guarded(a * J.matrix)
@inline Base.:-(J::Guarded, mass) = Guarded(J.matrix - mass)
@inline Base.:-(mass, J::Guarded) = Guarded(mass - J.matrix)

function DiffEqGPU.linear_solve(W::Guarded, b::SVector{N, T}) where {N, T}
    x, room = MVector{N, T}(undef), MVector{N * N, T}(undef)
    return SVector(Op.solve!(x, room, permutedims(W.matrix), b, N, 1))
end

@inline function DiffEqGPU.build_J_W(_, g::Scaled, γ, dt)
    @inline function J(u::SVector{N}, _, θ) where {N}
        entries = g.field.system.jacobian(u, inputs(g.field, clock(g, θ)))
        matrix = (g.t1 - g.t0) * SMatrix{N, N}(map(finite_or_zero, entries))
        return N <= 3 ? matrix : Guarded(matrix)
    end
    @inline W(u, p, θ) = γ * dt * J(u, p, θ) - g.mass_matrix
    return J, W
end

@inline function DiffEqGPU.build_tgrad(_, g::Scaled)
    return @inline (u, _, θ) ->
        (g.t1 - g.t0)^2 * map(finite_or_zero, g.field.system.rate(u, inputs(g.field, clock(g, θ))))
end

const Kvaerno = Union{DiffEqGPU.GPUKvaerno3, DiffEqGPU.GPUKvaerno5}
const Verner = Union{DiffEqGPU.GPUVern7, DiffEqGPU.GPUVern9}

# DiffEqGPU puts the second stage of Kvaerno's methods at γ and not 2γ, which leaves them of first
# order where f depends on time.
@inline misplaced(alg, ::Type{T}) where {T} = T(NaN)
@inline misplaced(::DiffEqGPU.GPUKvaerno3, ::Type{T}) where {T} = DiffEqGPU.Kvaerno3Tableau(T, T).γ
@inline misplaced(::DiffEqGPU.GPUKvaerno5, ::Type{T}) where {T} = DiffEqGPU.Kvaerno5Tableau(T, T).γ

"How many vectors a method's interpolant reads from the integrator."
kept(::DiffEqGPU.GPUTsit5) = Val(7)
kept(::Verner) = Val(10)
kept(::DiffEqGPU.GPURodas5P) = Val(3)
kept(::Union{DiffEqGPU.GPURodas4, DiffEqGPU.GPURosenbrock23}) = Val(2)
kept(::Kvaerno) = Val(0)

"Evaluations of f in one attempt; for Kvaerno's methods, one for each stage."
evaluations(::DiffEqGPU.GPUTsit5) = 6
evaluations(::DiffEqGPU.GPUVern7) = 10
evaluations(::DiffEqGPU.GPUVern9) = 16
evaluations(::DiffEqGPU.GPURosenbrock23) = 3
evaluations(::DiffEqGPU.GPURodas4) = 6
evaluations(::DiffEqGPU.GPURodas5P) = 8
evaluations(::DiffEqGPU.GPUKvaerno3) = 4
evaluations(::DiffEqGPU.GPUKvaerno5) = 7

"The power of the step size in the error estimate."
error_order(alg) = DiffEqGPU.alg_order(alg)
error_order(::DiffEqGPU.GPURosenbrock23) = 3

const NO_CALLBACKS = (continuous_callbacks = (), discrete_callbacks = ())

@inline function unit_integrator(alg, f::Field, u, t0::T, t1::T) where {T}
    g, probe = Scaled(f, t0, t1, mass_matrix(f.system.mass, f, u, t0), misplaced(alg, T)), Probe(u)
    integrator = DiffEqGPU.init(
        alg, g, false, u, zero(T), one(T), one(T), nothing, probe, probe, nothing, nothing,
        NO_CALLBACKS, nothing,
    )
    return integrator, probe
end

@generated function stages(integrator, ::Val{N}) where {N}
    return Expr(:block, Expr(:meta, :inline), Expr(:tuple, (:(integrator.$(Symbol(:k, k))) for k in 1:N)...))
end

@generated function stages!(integrator, ks::Tuple)
    assignments = (:(integrator.$(Symbol(:k, k)) = ks[$k]) for k in 1:fieldcount(ks))
    return Expr(:block, Expr(:meta, :inline), assignments...)
end

struct KernelCurve{A, F, T, U, K}
    alg::A
    field::F
    t0::T
    t1::T
    u0::U
    u1::U
    ks::K
end

function (c::KernelCurve)(t::T) where {T}
    integrator, _ = unit_integrator(c.alg, c.field, c.u0, c.t0, c.t1)
    integrator.u = c.u1
    stages!(integrator, c.ks)
    return DiffEqGPU._ode_interpolant((t - c.t0) / (c.t1 - c.t0), one(T), c.u0, integrator)
end

# Hermite's cubic. DiffEqGPU's own has the slope at the end in place of that at the start.
function (c::KernelCurve{<:Kvaerno})(t)
    h = c.t1 - c.t0
    θ, rise = (t - c.t0) / h, c.u1 - c.u0
    bend = (1 - 2θ) * rise + (θ - 1) * h * c.field(c.u0, c.t0) + θ * h * c.field(c.u1, c.t1)
    return c.u0 + θ * rise + θ * (θ - 1) * bend
end

"The step from `t0` to `t1`, its error estimate, and for Tsit5 the slope at its end."
@inline function attempt(alg, f::Field, u, slope, t0, t1)
    integrator, probe = unit_integrator(alg, f, u, t0, t1)
    if alg isa DiffEqGPU.GPUTsit5
        integrator.u_modified, integrator.k7 = false, (t1 - t0) * slope
    end
    DiffEqGPU.step!(integrator, nothing, nothing)
    curve = KernelCurve(alg, f, t0, t1, u, integrator.u, stages(integrator, kept(alg)))
    return curve, probe.error, alg isa DiffEqGPU.GPUTsit5 ? f(curve.u1, t1) : slope
end
