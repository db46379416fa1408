# A member's callbacks and switches on time, as SciML's callbacks. SciML finds the roots.

# The rows of `Member.events`, and the kinds.
const KIND, SAVE_BEFORE, SAVE_AFTER, UP, DOWN = 1:5
const CONTINUOUS, DISCRETE, PRESET = 0:2

of_kind(m::Member, kind) = (k for k in axes(m.events, 2) if m.events[KIND, k] == kind)
has_kind(m::Member, kind) = any(==(kind), view(m.events, KIND, :))

function callbacks(m::Member)
    # An SDE's path is known only at the steps.
    save_positions, interp_points = (false, false), has_kind(m, CONTINUOUS) && !haskey(m.outputs, :noise) ? 33 : 0
    return SciMLBase.CallbackSet(
        SciMLBase.VectorContinuousCallback(
            conditions!, cross!, max(size(m.events, 2), 1);
            save_positions, repeat_nudge = 0, interp_points,
        ),
        SciMLBase.DiscreteCallback(is_due, integrator -> arrive!(integrator, true); initialize = begin!, save_positions),
    )
end

"The values of the conditions, and their rates as the state moves along `du`."
function conditions(m::Member, u, t, du = velocity(m, u, t))
    both = evaluate(m, :conditions, u, t, du)
    return both[1:(end ÷ 2)], both[(end ÷ 2 + 1):end]
end

"With a singular mass matrix, f lacks the rates of the algebraic variables. They come from a difference."
function velocity(m::Member, u, t)
    haskey(m.outputs, :constraint_step) || return drift(u, m, t)
    du = pinv(reshape(evaluate(m, :mass, u, t), length(u), :)) * drift(u, m, t)
    δ = direction_of(m.tspan) * 100 * moment(m, t)
    return (constrained(m, u + δ * du, t + δ) - constrained(m, u, t)) / δ
end

# At its own root a condition's sign is only rounding. So `Member.firings` has, for each, the time of
# its last firing, how long after that its sign is taken as known, and that sign. SciML would skip a
# hundredth of the next step instead, and so let a ball with short bounces fall through the floor.
function conditions!(out, u, t, integrator)
    m = integrator.p
    out .= 1
    has_kind(m, CONTINUOUS) || return
    values = evaluate(m, :conditions, u, t, u)
    for k in of_kind(m, CONTINUOUS)
        last, quiet, side = m.firings[k]
        out[k] = abs(t - last) < quiet ? side : values[k]
    end
end

"A time that is short beside `interval`, but long enough for a condition to clear its rounding."
moment(t, interval) = 1e-10 * abs(interval) + 16 * eps(t)
moment(m::Member, t) = moment(t, min(abs(m.tspan[2] - m.tspan[1]), 1))

function begin!(callback, u, t, integrator)
    m = integrator.p
    m.integrator = integrator
    arrive!(integrator, false)
    SciMLBase.derivative_discontinuity!(integrator, true)
    m.implicit = is_implicit(integrator)
    has_kind(m, CONTINUOUS) || return
    (values, rates), sways = conditions(m, integrator.u, t), evaluate(m, :sways, integrator.u, t)
    for k in of_kind(m, CONTINUOUS)
        abs(values[k]) <= 2 * eps() * finite_or_zero(sways[k]) && (m.firings[k] = (t, moment(m, t), haskey(m.outputs, :noise) ? 0 : sign(integrator.tdir * rates[k])))
    end
end

"`directions` has 1 for each condition that crosses upwards here, and -1 for downwards."
function cross!(integrator, directions)
    m, t = integrator.p, integrator.t
    crossed, (values, rates) = findall(!=(0), directions), conditions(m, constrained(m, integrator.u, t), t)
    # At a root on the step's very start, the discrete callbacks have had their turn before these effects.
    waiting = [k for k in of_kind(m, DISCRETE) if t == m.t0 && values[k] == 0]
    for k in crossed
        last, quiet, _ = m.firings[k]
        abs(t - last) <= 2 * quiet && return fail!(integrator, ReturnCode.DtLessThanMin)   # they pile up
        across = Symbol(:across, k)   # see graph/conditions.py
        haskey(m.outputs, across) && (integrator.u .= evaluate(m, across, integrator.u, t, [-float(directions[k])]))
        m.events[directions[k] > 0 ? UP : DOWN, k] == 0 || apply!(integrator, k, directions[k] < 0, 0)
    end
    new_values, new_rates = conditions(m, constrained(m, integrator.u, t), t)
    for k in crossed
        gap = abs(t - (isnan(m.firings[k][1]) ? m.t0 : m.firings[k][1]))
        moved = abs(new_values[k] - values[k]) > moment(t, gap) * abs(rates[k])
        onwards = sign(new_rates[k]) == sign(rates[k]) ? directions[k] : -directions[k]
        # Meeting the constraints takes the state off the root, by about the tolerance.
        lag = 4 * abs(values[k]) / min(abs(rates[k]), abs(new_rates[k]))
        quiet = moment(t, gap) + (haskey(m.outputs, :constraint_step) && !moved && lag < gap / 20 ? lag : 0.0)
        m.firings[k] = (t, quiet, moved ? sign(new_values[k]) : haskey(m.outputs, :noise) ? 0 : onwards)
        # Where the method is exact, steps would grow tenfold at each bounce.
        if integrator.opts.adaptive && !haskey(m.outputs, :noise) && 0 < 4 * gap < abs(SciMLBase.get_proposed_dt(integrator))
            SciMLBase.set_proposed_dt!(integrator, integrator.tdir * 4 * gap)
        end
    end
    foreach(k -> holds(m, k, integrator.u, t) && apply!(integrator, k, false, 0), waiting)
    return mark_switch!(integrator)
end

due_stops(m::Member, t) = searchsorted(m.stops, t; rev = direction_of(m.tspan) < 0)
function holds(m::Member, k, u, t)
    evaluate(m, :conditions, u, t, u)[k] != 0 || return false
    once = Symbol(:once, k)   # the roundings of the time that an instant may hold for
    return !(haskey(m.outputs, once) && abs(t - m.firings[k][1]) < only(evaluate(m, once, u, t)) * eps() * abs(t))
end

function is_due(u, t, integrator)
    m = integrator.p
    advanced, m.implicit, fallen, back = t != m.t0, is_implicit(integrator), strayed(m, u, t), set_back(m, u, t)
    m.t0 = t
    m.u0 .= back
    foreach(k -> m.u0[k] = 0, fallen)
    advanced && is_running(integrator) || return false
    return !isempty(fallen) || m.goes_back && back != u || t == m.switch || any(j -> m.labels[1, j] >= 0, due_stops(m, t)) || any(k -> holds(m, k, u, t), of_kind(m, DISCRETE))
end

"Fire the discrete and the preset callbacks in their given order, and pass a switch on time."
function arrive!(integrator, stepped::Bool)
    m, t = integrator.p, integrator.t
    stepped && integrator.u != m.u0 && last(integrator.sol.t) == t && (integrator.sol.u[end] = copy(m.u0))
    integrator.u .= m.u0   # with what has strayed put back
    for k in axes(m.events, 2)
        stepped && m.events[KIND, k] == DISCRETE && holds(m, k, integrator.u, t) && apply!(integrator, k, false, 0)
        for j in due_stops(m, t)
            m.labels[1, j] == k - 1 && apply!(integrator, k, false, m.labels[2, j])
        end
    end
    t == m.switch && pass_switch!(integrator)
    return mark_switch!(integrator)
end

"An algebraic variable may jump here, and take a condition across zero."
function pass_switch!(integrator)
    m, t, old = integrator.p, integrator.t, copy(integrator.u)
    move!(integrator, integrator.u)
    is_running(integrator) && has_kind(m, CONTINUOUS) && old != integrator.u || return
    before, after = (evaluate(m, :conditions, u, t, u) for u in (old, integrator.u))
    directions = zeros(size(m.events, 2))
    for k in of_kind(m, CONTINUOUS)
        before[k] * after[k] < 0 && t != m.firings[k][1] && (directions[k] = sign(after[k]))
    end
    return cross!(integrator, directions)
end

function mark_switch!(integrator)
    m = integrator.p
    is_running(integrator) && !isnan(m.switch) && SciMLBase.add_tstop!(integrator, m.switch)
    return nothing
end

"The effect of callback `k`, with the rows that it saves."
function apply!(integrator, k, downward::Bool, index)
    is_running(integrator) || return
    m, t, n = integrator.p, integrator.t, length(integrator.u)
    new = evaluate(m, :effect, integrator.u, t, (Float64(2 * (k - 1) + downward), Float64(index)))
    all(isfinite, view(new, 1:n)) || return fail!(integrator, ReturnCode.Unstable)
    # The end is saved as it was before any effect there.
    before = m.events[SAVE_BEFORE, k] != 0 || (m.events[SAVE_AFTER, k] == 0 && (new[end] != 0 || t == m.tspan[2]))
    before && last(integrator.sol.t) != t && SciMLBase.savevalues!(integrator, true)
    m.events[KIND, k] == DISCRETE && (m.firings[k] = (t, 0.0, 0.0))
    m.p = new[(n + 1):(end - 1)]
    move!(integrator, new[1:n])
    m.events[SAVE_AFTER, k] != 0 && SciMLBase.savevalues!(integrator, true)
    new[end] != 0 && is_running(integrator) && SciMLBase.terminate!(integrator)
    return nothing
end

function move!(integrator, u)
    m = integrator.p
    u = settled(m, u, integrator.t)
    all(isfinite, u) || return fail!(integrator, ReturnCode.InitialFailure)
    integrator.u .= m.u0 .= u
    return nothing
end

# `report!` takes `uprev` for the last good state.
fail!(integrator, code) = (integrator.uprev .= integrator.u; SciMLBase.terminate!(integrator, code); nothing)

"""
Whether the trial step to `u` at `t` must be shorter, for reasons that its error estimate cannot see.
SciML compares a condition's signs at a few points, so a step may not hold a bend that could hide a
crossing. A Rosenbrock method sees no error in a jump of f just before the step's end. What has
strayed below 0 is put back there, so it may stray by no more than abstol. Beyond a pole, a
saturating term looks as it does before. Stages stall where the Jacobian collapses.
"""
function is_too_long(u, m::Member, t)
    any(k -> u[k] < -m.abstol[k], strayed(m, u, t)) && return true
    h, jumpy = t - m.t0, m.implicit && haskey(m.outputs, :switches)
    abs(h) > 100 * moment(m, t) || return false
    m.goes_back && error_norm((set_back(m, u, t) - u) ./ (m.abstol .+ m.reltol .* abs.(u)), t) > 1 && return true
    haskey(m.outputs, :poles) && any(<(0), evaluate(m, :poles, m.u0, m.t0) .* evaluate(m, :poles, u, t)) && return true
    if haskey(m.outputs, :edges)
        estimate = OrdinaryDiffEqCore.get_EEst(m.integrator)::Float64
        is_underrated(evaluate(m, :edges, m.u0, m.t0), evaluate(m, :edges, u, t), estimate) && return true
    end
    if m.implicit && haskey(m.outputs, :conductances) && 1000 * OrdinaryDiffEqCore.get_EEst(m.integrator)::Float64 > 1
        any(evaluate(m, :conductances, m.u0, m.t0, [abs(h)]) .> 3 * evaluate(m, :conductances, u, t, [abs(h)])) && return true
    end
    jumpy || has_kind(m, CONTINUOUS) || return false
    before, after = drift(m.u0, m, m.t0), drift(u, m, t)
    if jumpy && evaluate(m, :switches, m.u0, m.t0) != evaluate(m, :switches, u, t)
        error_norm(h .* (after .- before) ./ (m.abstol .+ m.reltol .* abs.(u)), t) > 1 && return true
    end
    has_kind(m, CONTINUOUS) || return false
    if m.implicit
        # Where f only magnifies the error in a stiff component, the chord is the better slope.
        chord = (u - m.u0) / h
        astray = @. abs((before + after) / 2 - chord) > (abs(before) + abs(after)) / 10
        before, after = ifelse.(astray, chord, before), ifelse.(astray, chord, after)
    end
    (g0, r0), (g1, r1) = conditions(m, m.u0, m.t0, before), conditions(m, u, t, after)
    return any(of_kind(m, CONTINUOUS)) do k
        isnan(g0[k]) == isnan(g1[k]) || return true   # It may cross on its way out of its domain.
        a, b, size = h * r0[k], h * r1[k], abs(g0[k]) + abs(g1[k])
        dips = g0[k] * g1[k] > 0 && g0[k] * a < 0 < g1[k] * b && abs(g0[k] / a) + abs(g1[k] / b) < 1
        return dips || abs(g1[k] - g0[k] - (a + b) / 2) > size / 20 || abs(b - a) > 4 * size
    end
end

"SciML's `isoutofdomain`. After that a BDF keeps an order that it has no history for, so it gets a large error instead."
function is_rejected(u, m::Member, t)
    is_too_long(u, m, t) || return false
    m.integrator.alg isa Multistep || return true
    OrdinaryDiffEqCore.set_EEst!(m.integrator, 100)
    return false
end
