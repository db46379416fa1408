# Members as isbits problems, for DiffEqGPU's `EnsembleGPUKernel`.
#
# Its driver reports success whatever happens, so a result counts only if it is finite and reached
# the end. Every other member is handed back, for OrdinaryDiffEq to solve or to give its code.

"A generated function as `f(u, p, t)`. The first `P` entries of `p` are the member's, and data follows."
struct Static{N, P, F}
    f::F
end

Static(output::Output, job::Job) = Static{output.length, size(job.p, 1), typeof(output.f)}(output.f)

@inline function (output::Static{N, P})(u, p, t) where {N, P}
    out = MVector{N, eltype(u)}(undef)
    output.f(out, u, Inputs(p, Op.Span(p, P, length(p) - P), t, t, one(t), nothing))
    return SVector(out)
end

# SciML's wrapper is too large for the compiler to inline unasked, which would cost a third more time.
@inline (f::SciMLBase.ODEFunction{false, SciMLBase.FullSpecialize, <:Static})(u, p, t) = f.f(u, p, t)

"The same for a derivative of f, as a value of type `S`."
struct Derivative{S, F}
    f::F
end

Derivative{S}(f) where {S} = Derivative{S, typeof(f)}(f)

# DiffEqGPU solves up to three equations by Cramer's rule, and a determinant that overflows gives a
# step of zero with no error. NaN hands the member back instead.
@inline function (d::Derivative{S})(u, p, t::T) where {S, T}
    return S(map(x -> ifelse(abs(x) < cbrt(floatmax(T)) / 8, x, T(NaN)), finite_or_zero.(d.f(u, p, t))))
end

# Its kernels throw at a step below 1e-14, which loses the whole launch.
const SHORTEST_STEP = 1e-12

"""
A callback's condition, which holds when a member must be handed back. On the way it sets the next
step, since the driver has no `dtmax` or `maxiters`, and lets fixed steps drift and pass the end.
The last entry of `p` counts the steps.
"""
struct Guard{T, C, E}
    start::T
    fixed::T   # the step, or 0
    dtmin::T
    dtmax::T
    most::T
    onto_saves::Bool
    cancel::C
    edges::E
end

# Without the safepoint, a loop that never allocates would hold up every other thread's collector.
@inline cancelled(flag::Threads.Atomic{Bool}) = (GC.safepoint(); flag[])
@inline cancelled(::Nothing) = false

"Undo a step whose error was underrated. Nothing of it has been saved yet, and `qold` is its estimate."
@inline function take_back!(integrator, edges)
    (; u, t, uprev, tprev, p, dt, qold) = integrator
    if dt > 64 * eps(t) + 4 * SHORTEST_STEP && is_underrated(edges(uprev, p, tprev), edges(u, p, t), qold)
        integrator.u, integrator.t, integrator.dtnew, integrator.u_modified = uprev, tprev, dt / 3, true
    end
end
@inline take_back!(integrator, ::Nothing) = nothing

@inline function (guard::Guard{T})(_, _, integrator) where {T}
    take_back!(integrator, guard.edges)
    u, t = integrator.u, integrator.t
    steps, stop = integrator.p[end] + 1, integrator.tf
    integrator.p = Base.setindex(integrator.p, steps, length(integrator.p))
    next = guard.fixed > 0 ? muladd(steps + 1, guard.fixed, guard.start) : t + ifelse(integrator.dtnew > guard.dtmax, guard.dtmax, integrator.dtnew)
    if integrator.saveat !== nothing && guard.onto_saves
        times = integrator.saveat
        passed = unsafe_trunc(Int, Op.search(times, t + 4 * eps(T) * abs(t), Op.le))
        next = passed < length(times) ? min(next, @inbounds times[passed + 1]) : next
    end
    integrator.dtnew = h = (next < stop - 4 * eps(T) * abs(stop) ? next : stop) - t
    return t < stop && !(h >= guard.dtmin && steps < guard.most && isfinite(sum(u)) && !cancelled(guard.cancel))
end

"DiffEqGPU's `alg` on `backend`, for the problem `base` with each member's values."
struct Kernel{A, B, P, E}
    alg::A
    backend::B
    base::P
    edges::E
    constraint::Union{Output, Nothing}
end

function Kernel(job::Job{T}, outputs, alg, backend) where {T}
    n, rhs = size(job.u0, 1), Static(outputs[:rhs], job)
    u0, p = zero(SVector{n, T}), zero(SVector{size(job.p, 1) + length(job.data) + 1, T})
    stiff = alg isa DiffEqGPU.GPUODEImplicitAlgorithm ? (
        jac = Derivative{SMatrix{n, n, T, n * n}}(Static(outputs[:jacobian], job)),
        tgrad = Derivative{SVector{n, T}}(Static(outputs[:rate], job)),
        mass_matrix = haskey(outputs, :mass) ? SMatrix{n, n}(Static(outputs[:mass], job)(u0, [job.p[:, 1]; vec(job.data)], zero(T))) : I,
    ) : (;)
    f = SciMLBase.ODEFunction{false, SciMLBase.FullSpecialize}(rhs; stiff...)
    edges = haskey(outputs, :edges) ? Static(outputs[:edges], job) : nothing
    return Kernel(alg, backend, SciMLBase.ODEProblem{false}(f, u0, span_of(job, 1), p), edges, get(outputs, :constraint_step, nothing))
end

"Member `i`. It is isbits, whatever Python objects it came from."
@inline function problem(job::Job{T}, way::Kernel, i) where {T}
    U, P, own, tspan = typeof(way.base.u0), typeof(way.base.p), column(job.p, i), span_of(job, i)
    p = P(ntuple(k -> k <= length(own) ? own[k] : get(job.data, k - length(own), zero(T)), Val(length(P))))
    u0 = U(column(job.u0, i))
    if way.constraint !== nothing
        u0 = U(consistent(way.constraint, collect(u0), Inputs(own, job.data, tspan[1], tspan[1], one(T), nothing)))
    end
    return SciMLBase.ImmutableODEProblem{false}(way.base.f, u0, tspan, p)
end

"Whether member `i` has no stop to make, and saves at the times of member `first`."
fits(job::Job, i, first) = all(isnan, column(job.stops, i)) && (size(job.grid, 2) == 1 || isequal(column(job.grid, i), column(job.grid, first)))

"""
A first step over which the slope changes by less than itself, in a sample of the problems. Longer
ones can overflow, and the driver accepts a step that gives NaN.
"""
function first_step(probs, h)
    for x in view(probs, 1:cld(length(probs), 64):length(probs))
        slope = x.f(x.u0, x.p, x.tspan[1])
        size = error_norm(slope, h)
        while h > 4 * SHORTEST_STEP && error_norm(x.f(x.u0 + h * slope, x.p, x.tspan[1]) - slope, h) > size
            h /= 4
        end
    end
    return h
end

"What DiffEqGPU is given for these members: the problems, and the keywords."
function arguments(job::Job{T}, way::Kernel, members) where {T}
    (; adaptive, dt, dtmin, dtmax, maxiters, save_grid) = job.options
    probs, (start, stop) = [problem(job, way, i) for i in members], span_of(job, first(members))
    shortest = minimum(x -> x.tspan[2] - x.tspan[1], probs)
    guard = Guard(
        start, T(adaptive ? 0 : dt), T(max(dtmin, SHORTEST_STEP)), T(dtmax), min(T(maxiters), maxintfloat(T)),
        adaptive && way.alg isa DiffEqGPU.GPUODEImplicitAlgorithm, way.backend isa CPU ? job.cancel : nothing, way.edges,
    )
    saveat = save_grid ? unique!([listed(job.grid, first(members)); stop]) : nothing
    reach = guard.onto_saves && save_grid ? first(filter(>(start), saveat)) - start : shortest
    return probs, (;
        dt = T(min(dt > 0 ? dt : max(first_step(probs, shortest / 100), guard.dtmin), adaptive ? dtmax : Inf, reach)), saveat,
        # It takes one number for each. A fixed step is an adaptive one that is never rejected.
        abstol = adaptive ? minimum(i -> minimum(column(job.abstol, i)), members) : T(Inf), reltol = minimum(job.reltol),
        callback = SciMLBase.CallbackSet(DiffEqGPU.GPUDiscreteCallback(guard, SciMLBase.terminate!)),
    )
end

is_numerical(error) = nameof(typeof(error)) in (:ErrorException, :SingularException, :KernelException)

"Solve what can be solved of `part`, and give the other members."
function solve_part!(job::Job{T}, way::Kernel, part) where {T}
    alike = job.options.save_grid || !job.options.adaptive
    members = filter(part) do i
        start, stop = span_of(job, i)
        # The driver runs only forwards, and takes what is within 1e-14 of the end for the end.
        1e6 * SHORTEST_STEP < stop - start < Inf && fits(job, i, first(part)) && !(alike && (start, stop) != span_of(job, first(part)))
    end
    isempty(members) && return collect(part)
    probs, keywords = arguments(job, way, members)
    ts, us = try
        Base.CoreLogging.with_logger(Base.CoreLogging.NullLogger()) do
            there = KernelAbstractions.adapt(way.backend, probs)
            map(x -> convert(Array, x), DiffEqGPU.vectorized_asolve(there, way.base, way.alg; keywords...))
        end
    catch error
        is_numerical(cause(error)) || rethrow()
        return collect(part)
    end
    times = something(keywords.saveat, collect(span_of(job, first(members))))
    return store_finished!(job, members, times, ts, us, length(members) == length(part) ? Int[] : setdiff(part, members))
end

"Store the members that reached their end, and add the others to `left`."
function store_finished!(job, members, times, ts, us, left)
    kept = places(job, first(members), times, true)
    for (j, i) in enumerate(members)
        stop = span_of(job, i)[2]
        if ts[end, j] >= stop && isfinite(sum(sum, view(us, :, j)))
            # DiffEqGPU counts nothing, which SciML writes as -1.
            store!(job, i, times, k -> us[k, j], kept, stop, us[end, j], (1, -1, -1, -1))
        else
            push!(left, i)
        end
    end
    return left
end

# On the CPU that is one workgroup, which runs on the calling thread. A GPU's kernel cannot be
# cancelled, so it too gets a large job in parts.
part_size(job, way::Kernel) = way.backend isa CPU ? clamp(size(job.final, 2) ÷ (4 * Threads.nthreads()), 16, 1024) : 2^18
