# SciML problems with the user's own structures, for any Julia function to take, and for what is
# solved whole: DAEs, DDEs, and functions or callbacks that were not traced.

"A traced function of flat rows, `(u, p, t, extra) -> row`."
struct Compiled{T}
    output::Output
    data::Vector{T}
    direction::T
end

compiled(outputs, name::String, data, direction) = Compiled(outputs[Symbol(name)], Array(data), eltype(data)(direction))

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

"The same for a state whose first `count` entries are velocities, which some methods need apart."
function dynamical_problem(g::Flat, count::Int, u0, tspan, p; keywords...)
    parts = u0 isa RecursiveArrayTools.ArrayPartition ? u0.x : (u0[1:count], u0[(count + 1):end])
    rates(v, x, p, t) = g([flat(v); flat(x)], flat(p), t, Bool[])
    force!(dv, v, x, p, t) = assign!(dv, rates(v, x, p, t)[1:count])
    speed!(dx, v, x, p, t) = assign!(dx, rates(v, x, p, t)[(count + 1):end])
    return SciMLBase.DynamicalODEProblem{true}(force!, speed!, parts..., tspan, parameters(p); keywords...)
end

"`f` as a function that returns its result, which is shaped like `like`."
returning(f, like) = SciMLBase.isinplace(f, 4) ? (u, p, t) -> (out = zero(like); f(out, u, p, t); out) : f

# It is never in place: DiffEqNoiseProcess then overwrites the increments of a step that is rejected
# twice, which inflates the variance.
function sde_problem(f, g, kind::String, processes::Int, u0, tspan, p; keywords...)
    T = real(eltype(u0))
    noise = kind == "scalar" ? DiffEqNoiseProcess.WienerProcess(tspan[1], zero(T), zero(T)) : nothing
    noise_rate_prototype = kind == "general" ? zeros(T, length(u0), processes) : nothing
    drift, diffusion = returning(explicit(f, u0), u0), returning(explicit(g, u0), something(noise_rate_prototype, u0))
    return SciMLBase.SDEProblem{false}(drift, diffusion, u0, tspan, parameters(p); noise, noise_rate_prototype, keywords...)
end

function dae_problem(f, du0, differential_vars, u0, tspan, p; keywords...)
    make(differential_vars) = SciMLBase.DAEProblem(
        implicit(f, u0), du0, u0, tspan, parameters(p); differential_vars, initializealg = initializer(u0), keywords...,
    )
    return make(differential_vars === nothing ? differential(make(nothing)) : differential_vars)
end

"SciML's default only checks the initial values. This one's own tolerance is for a state of size 1."
function initializer(u0)
    size = maximum(abs, flat(u0))
    return DiffEqBase.BrownFullBasicInit(abstol = 1e-10 * (0 < size < 1 ? size : 1))
end

"Whether the residual reads each entry's derivative, at the start or beside it."
function differential(prob)
    function residual(du, u)
        SciMLBase.isinplace(prob) || return prob.f(du, u, prob.p, prob.tspan[1])
        out = zero(u)
        prob.f(out, du, u, prob.p, prob.tspan[1])
        return out
    end
    (; u0, du0), T = prob, eltype(prob.u0)
    u0 isa Number && return true
    moved(k) = setindex!(copy(du0), du0[k] + 1e10 * (1 + abs(du0[k])), k)
    reads(k, u) = !isequal(residual(moved(k), u), residual(du0, u))
    return reshape([reads(k, u0) || reads(k, u0 .* T(1.001) .+ T(1e-9) .* (u0 .== 0)) for k in eachindex(u0)], size(u0))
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

"SciML skips a hundredth of the step after a crossing, so steps shrink with the time between crossings."
function continuous_callback(condition, up, down, save_positions)
    last = Ref(NaN)
    paced(::Nothing) = nothing
    paced(effect) = function (integrator)
        (; t, tdir), gap = integrator, abs(integrator.t - last[])
        last[] = t
        0 < gap < 1e3 * eps(t) && return SciMLBase.terminate!(integrator, ReturnCode.DtLessThanMin)   # they pile up
        effect(integrator)
        if integrator.opts isa OrdinaryDiffEqCore.DEOptions && integrator.opts.adaptive && !(integrator.sol.prob isa SciMLBase.SDEProblem)
            0 < 4 * gap < abs(SciMLBase.get_proposed_dt(integrator)) && SciMLBase.set_proposed_dt!(integrator, tdir * 4 * gap)
        end
        return nothing
    end
    return SciMLBase.ContinuousCallback(condition_of(condition), paced(effect_of(up)), paced(effect_of(down)); save_positions)
end

"It fires once within so many `roundings` of the time."
function discrete_callback(condition, effect, save_positions, roundings)
    holds, last = condition_of(condition), Ref(NaN)
    function fires(u, t, integrator)
        holds(u, t, integrator) != 0 && !(abs(t - last[]) < roundings * eps() * abs(t)) || return false
        last[] = t
        return true
    end
    return SciMLBase.DiscreteCallback(fires, effect_of(effect); save_positions)
end

"Comes after the others, and never fires. It finds the `next` stop anew at the last, or once p or these slots of u have changed."
function stops_callback(next::CalledBack, slots)
    stop, seen = Ref(NaN), Ref{Any}(nothing)
    function look(u, t, integrator)
        now, tdir = [flat(integrator.p); flat(u)[slots]], integrator.tdir
        reached = tdir * (t - stop[]) >= -4 * eps(t)
        reached || !isequal(now, seen[]) || return false
        from = reached ? tdir * max(tdir * t, tdir * stop[]) : t
        seen[], stop[] = now, only(values_of(next, flat(u), flat(integrator.p), from, nothing))
        # A step of an ulp would throw a BDF off, so a stop that is there but for rounding serves.
        time = oftype(t, stop[])
        time == t && return look(u, nextfloat(t, Int(tdir)), integrator)
        there = any(x -> abs(tdir * x - time) <= 4 * eps(time), integrator.opts.tstops.valtree)
        there || !(tdir * (time - integrator.sol.prob.tspan[2]) < 0) || SciMLBase.add_tstop!(integrator, time)
        return false
    end
    initialize(callback, u, t, integrator) = SciMLBase.derivative_discontinuity!(integrator, look(u, t, integrator))
    return SciMLBase.DiscreteCallback(look, identity; initialize, save_positions = (false, false))
end

"Equal times each fire, with their own index."
function preset_callback(times, effect, save_positions)
    function affect!(integrator)
        foreach(k -> effect_of(effect, k - 1)(integrator), findall(==(integrator.t), times))
    end
    return DiffEqCallbacks.PresetTimeCallback(sort!(unique(times)), affect!; save_positions)
end

"Solve `prob` as trajectory `i` of `job`, on this thread. `sizes` is the address for `Sizes`."
function solve_whole(job::Job, i::Int, prob, alg, sizes::Int; callback, keywords...)
    seen = Sizes(sizes, size(job.u0, 1), job.options.adaptive)
    singular = prob isa SciMLBase.ODEProblem && prob.f.mass_matrix !== I
    callback = SciMLBase.CallbackSet(SciMLBase.DiscreteCallback(seen, identity; save_positions = (false, false)), callback)
    return integrate!(job, i, prob, alg; callback, (singular ? (; initializealg = initializer(prob.u0)) : (;))..., keywords...)
end

interpolate(sol, times) = stack(t -> flat(sol(t)), times)
