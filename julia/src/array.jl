# Members as the columns of one large problem, for DiffEqGPU's `EnsembleGPUArray`.

"An explicit method of OrdinaryDiffEq on `backend`."
struct Stacked{A, B, F}
    alg::A
    backend::B
    rhs::F
end

Stacked(job::Job, outputs, alg, backend) = Stacked(alg, backend, Static(outputs[:rhs], job))

# The members share their steps, under the root mean square of all their errors, in which one hard
# member would be lost. So the tolerances are divided by the root of their number, and there may be
# only so many that this stays well above rounding.
part_size(job::Job{T}, ::Stacked) where {T} = floor(Int, clamp((minimum(job.reltol) / (16 * eps(T)))^2, 1, 2^13))

"Solve `part` if all of it succeeds, and give the other members."
function solve_part!(job::Job{T}, way::Stacked, part) where {T}
    tspan = span_of(job, first(part))
    members = filter(part) do i
        fits(job, i, first(part)) && span_of(job, i) == tspan && isfinite(sum(column(job.u0, i)) + sum(column(job.p, i)))
    end
    (isempty(members) || tspan[1] == tspan[2]) && return collect(part)
    f, share = SciMLBase.ODEFunction{false, SciMLBase.FullSpecialize}(way.rhs), 1 / sqrt(T(length(members)))
    probs = [SciMLBase.ODEProblem{false}(f, job.u0[:, min(i, end)], tspan, [column(job.p, i); vec(job.data)]) for i in members]
    (; maxiters, save_steps, ragged, room) = job.options
    sol = DiffEqGPU.vectorized_map_solve(
        probs, way.alg, DiffEqGPU.EnsembleGPUArray(way.backend, 0.0), eachindex(probs), true;
        abstol = share * minimum(i -> minimum(column(job.abstol, i)), members), reltol = share * minimum(job.reltol),
        saveat = unique(listed(job.grid, first(part))), save_everystep = save_steps, save_start = true, save_end = true,
        dense = false, verbose = SILENT, unstable_check = (dt, u, p, t) -> job.cancel[], step_keywords(job, tspan)...,
        maxiters = ragged ? min(maxiters, room ÷ length(members)) : maxiters,
    )
    us = map(Array, sol.u)
    sol.retcode == ReturnCode.Success && all(u -> all(isfinite, u), us) || return collect(part)
    kept, counts = places(job, first(part), sol.t, true), (1, sol.stats.naccept, sol.stats.nreject, sol.stats.nf)
    for (j, i) in enumerate(members)
        store!(job, i, sol.t, k -> view(us[k], :, j), kept, tspan[2], view(last(us), :, j), counts)
    end
    return setdiff(part, members)
end
