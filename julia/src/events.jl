# Stops, callbacks and constraints: all that happens between two runs of plain steps.

# The rows of `job.events`, and the kinds.
const KIND, SAVE_BEFORE, SAVE_AFTER, UP, DOWN = 1:5
const CONTINUOUS, DISCRETE, PRESET = 0:2
const NO_EVENT = -1

@inline kind(job, k) = @inbounds job.events[KIND, k]
@inline flag(job, row, k) = @inbounds job.events[row, k] != 0

watches(::Nothing, T) = nothing
@inline watches(::Static{N}, ::Type{T}) where {N, T} = SVector(ntuple(_ -> Watch{T}(), Val(N ÷ 2)))
watches(conditions::Dynamic, ::Type{T}) where {T} = fill(Watch{T}(), conditions.length ÷ 2)

"The next time to step onto, and the field up to there, with its switches on time held."
@inline function choose_stop(job, f::Field, i, cursor, u, t, t_end)
    stop = t_end
    if f.system.next_stop !== nothing
        switch = @inbounds f.system.next_stop(u, inputs(f, t))[1]
        stop = before(f, switch, stop) ? switch : stop
        f = holding(f, t / 2 + stop / 2)
    end
    scheduled = listed(job.stops, cursor, i)
    return before(f, scheduled, stop) ? scheduled : stop, f
end

@inline is_due(job, i, cursor, t, event) =
    listed(job.stops, cursor, i) == t && entry(job.labels, 2cursor - 1, i) == event

"Newton's method on the algebraic equations of a singular mass matrix."
@inline function meet_constraints(f::Field, u, t::T, code) where {T}
    (f.system.constraint_step === nothing || code != RUNNING) && return u, code
    candidate, previous = u, T(Inf)
    for _ in 1:100
        step = f.system.constraint_step(candidate, inputs(f, t))
        candidate -= step
        move, size = sum(abs, step), maximum(abs, candidate)
        # It has settled when rounding keeps a small move from getting any smaller.
        stalled = previous <= move <= sqrt(eps(T)) * size
        isfinite(move) && (stalled || move <= eps(T)^2 * size) && return candidate, code
        previous = move
    end
    return u, INITIAL_FAILURE
end

@inline holds(f::Field, k, u, t) = point(f, k, t, u, u).value != 0

"Where the step along `curve` ends, at its first crossing if it has one, and whether any event is due."
@inline function shorten(job, f::Field, watches, curve, u0)
    t, due = curve.t1, false
    for k in 1:length(watches)
        kind(job, k) == CONTINUOUS || continue
        w = find_crossing(@inbounds(watches[k]), f, k, flag(job, UP, k), flag(job, DOWN, k), curve, u0)
        watches = replaced(watches, w, k)
        t = before(f, w.time, t) ? w.time : t
    end
    u = t == curve.t1 ? curve.u1 : t == curve.t0 ? u0 : curve(t)
    for k in 1:length(watches)
        w = @inbounds watches[k]
        # Crossings within rounding of the first fire with it; later ones are found again.
        together = abs(w.time - t) <= 4 * eps(typeof(t)) * abs(t)
        watches = replaced(watches, at_time(w, together ? t : oftype(t, NaN)), k)
        due = due || together || (kind(job, k) == DISCRETE && holds(f, k, u, t))
    end
    return watches, t, u, due
end

"The effect of callback `k`."
function apply(job, saver, f::Field, k, downward, index, u, t::T) where {T}
    flag(job, SAVE_BEFORE, k) && (saver = put_once(job, saver, t, u))
    new = f.system.effect(u, inputs(f, t, (T(2 * (k - 1) + downward), T(index))))
    changed = part(new, 0, u)
    code = !finite(changed) ? UNSTABLE : @inbounds(new[end]) != 0 ? TERMINATED : RUNNING
    f = with_parameters(f, part(new, length(u), f.p))
    u, code = meet_constraints(f, code == UNSTABLE ? u : changed, t, code)
    flag(job, SAVE_AFTER, k) && (saver = put(job, saver, t, u))
    return saver, f, u, code
end

"Fire the crossings at `t`. The last result is advice on the length of the next step."
@inline function fire_crossings(job, saver, f::Field, watches, u, t::T, code) where {T}
    longest = T(Inf)
    for k in 1:length(watches)
        w = @inbounds watches[k]
        (w.time == t && code == RUNNING) || continue
        if piling_up(w, f, k, u, t)
            code = DT_LESS_THAN_MIN
            break
        end
        gap = 4 * abs(t - w.last)
        longest = gap < longest ? gap : longest
        watches = replaced(watches, Watch(T(NaN), w.side, t, w.stride, w.next_band, w.next_band), k)
        saver, f, u, code = apply(job, saver, f, k, w.side > 0, 0, u, t)
    end
    return saver, f, watches, u, code, longest
end

"Fire the discrete and the preset callbacks at `t`, in their given order."
@inline function fire_others(job, saver, f::Field, i, cursor, stepped, u, t, code)
    for k in 1:size(job.events, 2)
        if kind(job, k) == DISCRETE && stepped && code == RUNNING && holds(f, k, u, t)
            saver, f, u, code = apply(job, saver, f, k, false, 0, u, t)
        end
        while code == RUNNING && is_due(job, i, cursor, t, k - 1)
            saver, f, u, code = apply(job, saver, f, k, false, entry(job.labels, 2cursor, i), u, t)
            cursor += 1
        end
    end
    return saver, f, cursor, u, code
end
