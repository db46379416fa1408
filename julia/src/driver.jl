# One trajectory, from start to end. With `SVector`s nothing here allocates, so it is a GPU kernel.
#
# A stepper is made by `stepper(method, job, f, problem)`, and has these functions:
#
#     restart(s, job, f, u, t, stop, longest)   after anything that may have changed u or f
#     advance(s, job, f, u, t, target)          one accepted step: (s, code, curve). It ends at
#                                               `target` if steps are fixed, and never beyond it
#     interpolates_well(s)
#     statistics(s)                             accepted steps, rejected steps, evaluations
#
# A curve has `t0`, `t1` and `u1`, and `curve(t)` is the state within the step.

"Fixed step number `taken` from `anchor`. Counting keeps rounding from building up."
@inline function fixed_target(f::Field, dt::T, anchor, taken, stop) where {T}
    t = muladd(T(taken), f.direction * dt, anchor)
    rounding = min(4 * eps(T) * max(abs(anchor), abs(stop)), dt / 4)
    return before(f, t, stop - f.direction * rounding) ? t : stop
end

@inline function solve!(job, system, method, problem::Problem{U, P, T}, i) where {U, P, T}
    options = job.options
    t, t_end = problem.tspan
    f = Field(system, problem.p, job.data, t, t_end < t ? -one(T) : one(T))
    cursor, stepped = 1, false
    stop, f = choose_stop(job, f, i, cursor, problem.u0, t, t_end)
    u, code = meet_constraints(f, problem.u0, t, finite(problem.u0) ? RUNNING : UNSTABLE)
    saver = save_start(job, i, t, u)
    arrived = u   # the end is saved as it was before any effect there
    s = stepper(method, job, f, problem)
    watched = watches(system.conditions, T)
    while code == RUNNING
        longest = T(Inf)
        while is_due(job, i, cursor, t, NO_EVENT)
            cursor += 1
        end
        if watched !== nothing
            saver, f, watched, u, code, longest = fire_crossings(job, saver, f, watched, u, t, code)
            saver, f, cursor, u, code = fire_others(job, saver, f, i, cursor, stepped, u, t, code)
        end
        code == RUNNING && t == t_end && (code = SUCCESS)
        stop, f = choose_stop(job, f, i, cursor, u, t, t_end)
        u, code = meet_constraints(f, u, t, code)
        code == RUNNING || break
        s = restart(s, job, f, u, t, stop, longest)
        anchor, taken, due, stepped = t, 0, false, true
        while t != stop && !due
            target = stop
            if !options.adaptive
                target = fixed_target(f, options.dt, anchor, taken += 1, stop)
                target == t && continue
            elseif !interpolates_well(s) && before(f, saver.next, stop)
                target = saver.next
            end
            s, code, curve = advance(s, job, f, u, t, target)
            cancelled(job.cancel) && (code = FAILURE)
            code == RUNNING || break
            if watched === nothing
                t, u = curve.t1, curve.u1
            else
                watched, t, u, due = shorten(job, f, watched, curve, u)
            end
            arrived = u
            saver = save_step(job, saver, f, curve, t, u, t_end)
        end
    end
    saver = save_end(job, saver, code, t, arrived)
    report!(job, i, u, t, (code, statistics(s)..., saver.count))
    return nothing
end

@inline function report!(job, i, u, t, counts)
    @inbounds begin
        for k in 1:length(u)
            job.final[k, i] = u[k]
        end
        job.t_final[i] = t
        clamped = map(count -> min(count, typemax(Int32)) % Int32, counts)
        for k in 1:length(clamped)
            job.counts[k, i] = clamped[k]
        end
    end
end
