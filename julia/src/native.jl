# Ordinary SciML problems, for any Julia function to take, and for the solves that the driver
# cannot do: DAEs, DDEs, and functions or callbacks that were not traced.

"A traced function of flat rows, `(u, p, t, extra) -> row`."
struct Compiled{T}
    output::Dynamic
    data::Vector{T}
    direction::T
end

function compiled(functions, name::String, data, direction)
    return Compiled(Dynamic(functions[Symbol(name)]...), Array(data), eltype(data)(direction))
end

function (g::Compiled{T})(u, p, t, extra) where {T}
    R = promote_type(eltype(u), typeof(t), eltype(p), eltype(extra), T)
    return g.output(convert(Vector{R}, u), Inputs(p, g.data, t, T(Op.plain(t)), g.direction, extra))
end

"The same from a Python function `(out, u, p, t, extra)`, which fills `length` entries."
struct CalledBack
    python::Any
    length::Int
end

function values_of(g::CalledBack, u, p, t, extra)
    out = zeros(g.length)
    g.python(out, collect(Float64, u), collect(Float64, p), Float64(t), extra)
    return out
end

function (g::CalledBack)(u, p, t, extra)
    numbers = extra isa Vector ? extra : Bool[]
    x, n = [u; t; numbers], length(u)
    at(y) = values_of(g, y[1:n], p, y[n + 1], extra isa Vector ? collect(Float64, y[(n + 2):end]) : extra)
    eltype(x) <: ForwardDiff.Dual || return convert(Vector{eltype(x)}, at(x))
    # Python cannot carry dual numbers, so their derivatives are differences.
    y = Float64.(Op.plain.(x))
    value, largest = at(y), maximum(abs, y[1:n])
    typical = max.(abs.(y), 1e-3 * (largest > 0 ? largest : 1e-2))
    typical[n + 1] = max(abs(y[n + 1]), 1e-3)
    slopes = map(1:ForwardDiff.npartials(eltype(x))) do k
        direction = ForwardDiff.partials.(x, k)
        δ = sqrt(eps()) * minimum(typical ./ abs.(direction))
        return isfinite(δ) ? (at(y + δ * direction) - value) / δ : zero(value)
    end
    R, V = eltype(x), ForwardDiff.valtype(eltype(x))
    return [R(V(value[i]), ForwardDiff.Partials(Tuple(V(s[i]) for s in slopes))) for i in eachindex(value)]
end

const Flat = Union{Compiled, CalledBack}

assign!(out, row) = (out .= shaped(out, row); nothing)

# Each of these gives a flat function the signature that SciML expects. Julia's own pass through.
explicit(f, u0) = f
explicit(g::Flat, ::Number) = (u, p, t) -> shaped(u, g(flat(u), flat(p), t, Bool[]))
explicit(g::Flat, ::AbstractArray) = (du, u, p, t) -> assign!(du, g(flat(u), flat(p), t, Bool[]))

implicit(f, u0) = f
implicit(g::Flat, ::Number) = (du, u, p, t) -> shaped(u, g(flat(u), flat(p), t, flat(du)))
implicit(g::Flat, ::AbstractArray) = (out, du, u, p, t) -> assign!(out, g(flat(u), flat(p), t, flat(du)))

past(h, p) = t -> collect(Float64, Op.plain.(flat(h(p, t))))
delayed(f, u0) = f
delayed(g::Flat, ::Number) = (u, h, p, t) -> shaped(u, g(flat(u), flat(p), t, past(h, p)))
delayed(g::Flat, ::AbstractArray) = (du, u, h, p, t) -> assign!(du, g(flat(u), flat(p), t, past(h, p)))

history(h, u0) = h
function history(g::Flat, u0)
    return function (p, t; idxs = nothing)
        u = shaped(u0, g(flat(u0), flat(p), t, Bool[]))
        return idxs === nothing ? u : u[idxs]
    end
end

lag(f) = f
lag(g::Flat) = (u, p, t) -> only(g(flat(u), flat(p), t, Bool[]))

parameters(p) = p === nothing ? SciMLBase.NullParameters() : p

function ode_problem(f, mass_matrix, u0, tspan, p; keywords...)
    rhs = explicit(f, u0)
    return SciMLBase.ODEProblem(
        mass_matrix === nothing ? rhs : SciMLBase.ODEFunction(rhs; mass_matrix), u0, tspan, parameters(p);
        keywords...,
    )
end

function sde_problem(f, g, kind::String, processes::Int, u0, tspan, p; keywords...)
    T = real(eltype(u0))
    noise = kind == "scalar" ? DiffEqNoiseProcess.WienerProcess(tspan[1], zero(T), zero(T)) : nothing
    noise_rate_prototype = kind == "general" ? zeros(T, length(u0), processes) : nothing
    return SciMLBase.SDEProblem(
        explicit(f, u0), explicit(g, u0), u0, tspan, parameters(p); noise, noise_rate_prototype, keywords...,
    )
end

function dae_problem(f, du0, differential_vars, u0, tspan, p; keywords...)
    # SciML's default only checks the initial values.
    initializealg = differential_vars === nothing ? DiffEqBase.ShampineCollocationInit() : DiffEqBase.BrownFullBasicInit()
    return SciMLBase.DAEProblem(implicit(f, u0), du0, u0, tspan, parameters(p); differential_vars, initializealg, keywords...)
end

function dde_problem(f, h, constant_lags, dependent_lags, u0, tspan, p; keywords...)
    return SciMLBase.DDEProblem(
        delayed(f, u0), u0, history(h, u0), tspan, parameters(p);
        constant_lags, dependent_lags = map(lag, dependent_lags), keywords...,
    )
end

condition_of(f) = f
condition_of(g::CalledBack) = (u, t, integrator) -> only(values_of(g, flat(u), flat(integrator.p), t, nothing))

effect_of(f, index = nothing) = f
function effect_of(g::CalledBack, index = nothing)
    return function (integrator)
        u, p = flat(integrator.u), flat(integrator.p)
        new = values_of(g, u, p, integrator.t, index)
        changed = shaped(integrator.u, convert(Vector{eltype(u)}, new[1:length(u)]))
        integrator.u isa Number ? (integrator.u = changed) : (integrator.u .= changed)
        row = new[(length(u) + 1):(end - 1)]
        row == p || (integrator.p = shaped(integrator.p, convert(Vector{eltype(p)}, row)))
        new[end] == 0 || SciMLBase.terminate!(integrator)
        return nothing
    end
end

function continuous_callback(condition, up, down, save_positions)
    return SciMLBase.ContinuousCallback(condition_of(condition), effect_of(up), effect_of(down); save_positions)
end

function discrete_callback(condition, effect, save_positions)
    holds = condition_of(condition)
    return SciMLBase.DiscreteCallback((u, t, integrator) -> holds(u, t, integrator) != 0, effect_of(effect); save_positions)
end

"Equal times each fire, with their own index."
function preset_callback(times, effect, save_positions)
    function affect!(integrator)
        foreach(k -> effect_of(effect, k - 1)(integrator), findall(==(integrator.t), times))
    end
    return DiffEqCallbacks.PresetTimeCallback(sort!(unique(times)), affect!; save_positions)
end

"The method for a problem, given the one that was named or `nothing`."
suited(prob, alg) = alg
suited(prob::SciMLBase.DAEProblem, ::Nothing) = OrdinaryDiffEqBDF.DFBDF()
suited(prob::SciMLBase.ODEProblem, ::Nothing) = default_algorithm("none", prob.f.mass_matrix !== I)
suited(prob::SciMLBase.SDEProblem, ::Nothing) =
    default_algorithm(prob.noise_rate_prototype === nothing ? "diagonal" : "general", false)
suited(prob::SciMLBase.DDEProblem, ::Nothing) = suited(prob, OrdinaryDiffEqTsit5.Tsit5())
suited(prob::SciMLBase.DDEProblem, alg::OrdinaryDiffEqCore.OrdinaryDiffEqAlgorithm) = DelayDiffEq.MethodOfSteps(alg)

"Calls `heartbeat` now and then, which lets Python raise KeyboardInterrupt."
mutable struct Pulse
    const heartbeat::Any
    count::Int
end

function (pulse::Pulse)(dt, u, p, t)
    (pulse.count += 1) % 256 == 0 && pulse.heartbeat()
    return !all(isfinite, u)
end

seed_of(seed, number) = path_key(seed, number) >> 1 | 1

"The solution, then its times, rows, last state, last time and counts."
function solve_whole(prob, alg, heartbeat, onto; saveat, tstops, keywords...)
    method = suited(prob, alg)
    extra = prob isa SciMLBase.ODEProblem && prob.f.mass_matrix !== I ? (; initializealg = DiffEqBase.BrownFullBasicInit()) : (;)
    # An implicit method's steps can be far longer than its interpolant is good for.
    stops = traits(method)[4] ? [tstops; onto] : tstops
    integrator = SciMLBase.init(
        prob, method; saveat, tstops = stops, save_start = true, save_end = true, verbose = SILENT,
        unstable_check = Pulse(heartbeat, 0), drift_weight(method, keywords[:reltol])..., extra..., keywords...,
    )
    SciMLBase.solve!(integrator)
    sol = integrator.sol
    counts = (code_of(sol.retcode), sol.stats.naccept, sol.stats.nreject, sol.stats.nf)
    return sol, sol.t, rows_of(sol.u, prob), flat(integrator.u), integrator.t, counts
end

rows_of(states, prob) = isempty(states) ? zeros(length(flat(prob.u0)), 0) : stack(flat, states)
interpolate(sol, times) = rows_of([sol(t) for t in times], sol.prob)
