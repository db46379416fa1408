# Finding where a continuous callback's condition crosses zero within a step.

# Bounds on the work in one step, for a condition that is all noise or all jumps.
const MOST_HALVINGS, MOST_ITERATIONS = 4096, 200

"What is remembered of one condition."
struct Watch{T}
    time::T     # of the crossing that is about to fire, or NaN
    side::T     # the sign that the condition had before it
    last::T     # the time of the last firing
    stride::T
    band::T     # just after a firing, the sign of a value this small means nothing
    next_band::T
end

Watch{T}() where {T} = Watch{T}(NaN, 0, NaN, Inf, 0, 0)

@inline at_time(w::Watch, time) = Watch(time, w.side, w.last, w.stride, w.band, w.next_band)

"A time, with the condition's value and rate there."
struct Point{T}
    t::T
    value::T
    rate::T
end

function point(f::Field, k, t, u, du)
    found = f.system.conditions(u, inputs(f, t, du))
    return @inbounds Point(t, found[k], found[length(found) ÷ 2 + k])
end

# A curve is a polynomial of low degree, so a central difference of it is accurate.
function slope(curve, t::T) where {T}
    δ = max(T(cbrt(eps(T))) * abs(curve.t1 - curve.t0), 2 * eps(t))
    return (curve(t + δ) - curve(t - δ)) / ((t + δ) - (t - δ))
end

point(f::Field, k, curve, t) = point(f, k, t, curve(t), slope(curve, t))

"Whether f is du/dt: there is no noise and no mass matrix."
@inline knows_slope(f::Field) = f.system.noise === nothing && f.system.mass === nothing

"""
March along the step in strides over which condition `k` is close to a parabola, up to the first
crossing in a direction that has an effect.
"""
function find_crossing(w::Watch{T}, f::Field, k, up, down, curve, u0) where {T}
    direction, t0, t1 = f.direction, curve.t0, curve.t1
    a = point(f, k, t0, u0, knows_slope(f) ? f(u0, t0) : slope(curve, t0))
    unclear = abs(a.value) <= w.band
    band = unclear ? w.band : zero(T)
    heading = sign(a.rate * direction)
    side = !unclear ? sign(a.value) : heading == 0 && band > 0 ? w.side : heading
    stride, finest = min(w.stride, abs(t1 - t0) / 2), 4 * eps(T) * max(abs(t0), abs(t1))
    halvings = 0
    while a.t != t1
        stride = max(stride, finest)
        t = a.t + direction * stride
        b = point(f, k, curve, before(f, t + direction * finest, t1) ? t : t1)
        width = abs(b.t - a.t)
        defect = abs(b.value - a.value - (b.t - a.t) * (a.rate + b.rate) / 2)
        allowed = (abs(a.value) + abs(b.value)) / 20
        if defect > allowed && stride > finest && halvings < MOST_HALVINGS
            halvings, stride = halvings + 1, width / 2
            continue
        end
        # A stride of a whole period can look smooth too, so strides grow warily near a bend.
        straight = max(8 * defect, width * abs(b.rate - a.rate) / 5) <= allowed
        stride = max(stride, width * (straight || halvings >= MOST_HALVINGS ? T(3) : T(1.25)))
        level = min(side * a.value, zero(T))
        crossed = side * b.value < level || (b.value == 0 && side * a.value > 0)
        if !crossed && side * direction * a.rate < 0 < side * direction * b.rate
            crossed, b = look_into_dip(f, k, curve, a, b, side, level)
        end
        if crossed && (side < 0 ? up : down)
            time, next_band = refine(f, k, curve, a, b, side, level)
            return Watch(time, side, w.last, stride, band, next_band)
        elseif crossed || side == 0
            side = b.value == 0 ? sign(b.rate * direction) : sign(b.value)
        end
        a = b
    end
    return Watch(T(NaN), side, w.last, stride, band, w.next_band)
end

"The condition turns back between `a` and `b`. Whether it crosses first, and a point beyond that."
function look_into_dip(f, k, curve, a, b, side, level)
    low, high = a, b
    for _ in 1:60
        reach = abs(high.t - low.t) * max(abs(low.rate), abs(high.rate))
        min(side * low.value, side * high.value) - reach < level || break
        middle = point(f, k, curve, low.t / 2 + high.t / 2)
        side * middle.value < level && return true, middle
        low, high = side * f.direction * middle.rate < 0 ? (middle, high) : (low, middle)
    end
    return false, b
end

"Newton's method in a bracket, down to the last time that has not yet crossed."
function refine(f, k, curve, a::Point{T}, b, side, level) where {T}
    low, high, latest = b.value == 0 ? b : a, b, b
    for count in 1:MOST_ITERATIONS
        resolution = eps(T) * max(abs(high.t), T(1e-6) * abs(curve.t1 - curve.t0))
        abs(high.t - low.t) > resolution || break
        move = (side * level - latest.value) / latest.rate
        # Once it has converged, a nudge across the root closes the bracket.
        nudge = T(0.75) * resolution * (latest.t == low.t ? f.direction : -f.direction)
        t = latest.t + (abs(move) < abs(nudge) ? nudge : move)
        trusted = before(f, low.t, t) && before(f, t, high.t) && (count < 8 || isodd(count))
        latest = point(f, k, curve, trusted ? t : low.t / 2 + high.t / 2)
        low, high = side * latest.value >= level ? (latest, high) : (low, latest)
    end
    return low.t, 4 * (abs(low.value) + abs(high.value)) + floatmin(T)
end

"Whether firings are piling up, so that the trajectory cannot get past them."
function piling_up(w::Watch{T}, f::Field, k, u, t) where {T}
    abs(t - w.last) <= 16 * eps(T) * abs(t) && return true
    # Bounces smaller than the curve's own error cross on it while the state is still moving away.
    return knows_slope(f) && w.band > 0 && w.side * f.direction * point(f, k, t, u, f(u, t)).rate > 0
end
