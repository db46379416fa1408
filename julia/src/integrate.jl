# One SciML problem, solved by SciML into its place in a job.

const SILENT = DiffEqBase.DEVerbosity(DiffEqBase.SciMLLogging.None())

"The method for a problem, given the one that was named or `nothing`."
suited(prob, alg) = alg
suited(prob::SciMLBase.DAEProblem, ::Nothing) = OrdinaryDiffEqBDF.DFBDF()
function suited(prob::SciMLBase.ODEProblem, ::Nothing)
    stiff = OrdinaryDiffEqRosenbrock.Rodas5P()
    return prob.f.mass_matrix === I ? OrdinaryDiffEqTsit5.AutoTsit5(stiff) : stiff
end
suited(prob::SciMLBase.SDEProblem, ::Nothing) =
    prob.noise_rate_prototype === nothing ? StochasticDiffEq.SOSRI() : StochasticDiffEq.LambaEM()
suited(prob::SciMLBase.DDEProblem, ::Nothing) = suited(prob, OrdinaryDiffEqTsit5.Tsit5())
suited(prob::SciMLBase.DDEProblem, alg::OrdinaryDiffEqCore.OrdinaryDiffEqAlgorithm) = DelayDiffEq.MethodOfSteps(alg)

# These methods take the drift's whole increment for its error, which is at most about its square.
# Unweighted, a step could change the state by no more than reltol.
drift_weight(::Union{StochasticDiffEq.SOSRI, StochasticDiffEq.SRIW1}, reltol) = (; delta = sqrt(max(reltol, eps(reltol))))
drift_weight(alg, reltol) = (;)

# SciML has their second stage at γ and not 2γ, which leaves them of first order where f reads t.
const Kvaerno = Union{OrdinaryDiffEqSDIRK.Kvaerno3, OrdinaryDiffEqSDIRK.Kvaerno4, OrdinaryDiffEqSDIRK.Kvaerno5}
mend!(::Kvaerno, integrator) = integrator.cache.tab.c[2] = 2 * integrator.cache.tab.Ai[2, 2]
mend!(alg, integrator) = nothing

const Multistep = Union{OrdinaryDiffEqBDF.FBDF, OrdinaryDiffEqBDF.QNDF, OrdinaryDiffEqBDF.DFBDF}

# SciML's smoothed error estimate for SDIRK methods has a factor of dt too many, so it vanishes in small units
# of time. And with an old Jacobian, they and the BDFs take one Newton step for convergence where it is not.
function mended(alg)
    parentmodule(typeof(alg)) === OrdinaryDiffEqSDIRK || alg isa Multistep || return alg
    newton = OrdinaryDiffEqNonlinearSolve.NLNewton
    nlsolve = alg.nlsolve === newton() ? newton(fast_convergence_cutoff = 0) : alg.nlsolve
    return SciMLBase.remake(alg; nlsolve, (hasproperty(alg, :smooth_est) ? (; smooth_est = false) : (;))...)
end
mended(alg::OrdinaryDiffEqCore.CompositeAlgorithm) = OrdinaryDiffEqCore.CompositeAlgorithm(map(mended, alg.algs), alg.choice_function)
mended(alg::DelayDiffEq.MethodOfSteps) = DelayDiffEq.MethodOfSteps(mended(alg.alg); alg.fpsolve, constrained = DelayDiffEq.isconstrained(alg))

# SciML cuts a step at a stop twice over. Where only the second cut bites, it interpolates as if the
# step had its full length. So the first step is cut beforehand, and none grows at a change of method.
function cut_first_step!(integrator)
    SciMLBase.has_tstop(integrator) || return
    room = SciMLBase.first_tstop(integrator) - integrator.tdir * integrator.t
    0 < room < abs(integrator.dt) && (integrator.dt = integrator.tdir * room)
    return nothing
end

function mend!(::OrdinaryDiffEqCore.CompositeAlgorithm, integrator)
    choice = integrator.alg.choice_function
    choice isa OrdinaryDiffEqCore.AutoSwitchCache && (choice.dtfac = 1)
    return nothing
end

# SciML gives up on a NaN error estimate. A huge one only rejects the step.
error_norm(x::Number, t) = abs(Op.plain(x))
function error_norm(v::AbstractArray, t)
    norm = sqrt(sum(x -> abs2(Op.plain(x)), v) / length(v))
    return isfinite(norm) ? norm : sqrt(floatmax(norm))
end

"Whether steps are implicit just now. These can be far longer than their interpolant is good for."
is_implicit(integrator) = is_implicit(integrator.alg, integrator)
is_implicit(alg, integrator) = !(integrator.sol.prob isa SciMLBase.SDEProblem)
is_implicit(alg::OrdinaryDiffEqCore.OrdinaryDiffEqAlgorithm, integrator) = OrdinaryDiffEqCore.isimplicit(alg)
is_implicit(::OrdinaryDiffEqCore.CompositeAlgorithm, integrator) = integrator.cache.current > 1

# reltol is a share of the level, and that may be most of a slight swing. So it starts low, and comes to
# its value as the state moves by so many tolerances, or by this share of its level.
const RESOLVED, RESOLVED_SHARE, FINEST = 1e4, 0.03, 1e-10

"Where a solve began, and the tolerances that it was given. Its motion has earned `share` of them."
mutable struct Swing{U, A, R}
    const start::U
    const abstol::A
    const reltol::R
    const with_abstol::Bool
    share::Float64
end

"Set the tolerances for the motion so far. It gives `nothing` once they are the given ones."
function follow!(swing::Swing, integrator)
    (; start, abstol, reltol), u, T = swing, integrator.u, real(eltype(integrator.u))
    moved, tightest = maximum(@. abs(u - start) / (abstol + reltol * abs(u) + floatmin(T))), minimum(reltol)
    least = max(FINEST, 16 * eps(T)) / tightest
    swing.share = min(max(swing.share, least, moved / min(RESOLVED, RESOLVED_SHARE / tightest)), 1)
    # At a jump in f, the lower ones may ask for steps that are shorter than t can tell.
    share = T(abs(integrator.dtpropose) < 1e4 * eps(integrator.t) ? 1 : swing.share)
    integrator.opts.reltol = share * reltol
    swing.with_abstol && (integrator.opts.abstol = share * abstol)
    return swing.share < 1 ? swing : nothing
end

"Looks at each step. `failure` is the code and the last good point, once it has ended the solve."
mutable struct Watchdog
    const cancel::Threads.Atomic{Bool}
    const heartbeat::Any   # lets Python raise KeyboardInterrupt, where this runs on its thread
    const largest::Float64
    const room::Int
    const ahead::Vector{Float64}   # the save times that have no stop yet, the next one last
    steps::Int
    failure::Any
    proposed::Float64
    swing::Union{Swing, Nothing}
end

is_running(integrator) = integrator.sol.retcode in (ReturnCode.Default, ReturnCode.Success)

function (dog::Watchdog)(u, t, integrator)
    GC.safepoint()
    (dog.steps += 1) % 256 == 0 && dog.heartbeat()
    if dog.cancel[] || length(integrator.sol.t) > dog.room || !all(x -> abs(x) <= dog.largest, u)
        dog.failure = (ReturnCode.Unstable, integrator.tprev, copy(integrator.uprev))
        return true
    end
    look_ahead!(dog, integrator)
    dog.swing === nothing || (dog.swing = follow!(dog.swing, integrator))
    integrator.sol.prob isa SciMLBase.SDEProblem && integrator.opts.adaptive && keep_pace!(dog, integrator)
    return false
end

# An SDE's steps grow by an eighth at most, so they would be slow to recover from one that a stop cut short.
function keep_pace!(dog::Watchdog, integrator)
    stopped = SciMLBase.has_tstop(integrator) && SciMLBase.first_tstop(integrator) <= integrator.tdir * integrator.t
    dog.proposed = max(abs(integrator.dtpropose), stopped * dog.proposed)
    stopped && SciMLBase.set_proposed_dt!(integrator, integrator.tdir * dog.proposed)
end

function look_ahead!(dog::Watchdog, integrator)
    while !isempty(dog.ahead) && integrator.tdir * (last(dog.ahead) - integrator.t) <= 0
        pop!(dog.ahead)
    end
    if !isempty(dog.ahead) && is_running(integrator) && is_implicit(integrator)
        next = oftype(integrator.t, last(dog.ahead))
        SciMLBase.first_tstop(integrator) > integrator.tdir * next && SciMLBase.add_tstop!(integrator, next)
    end
end

function start_watching!(callback, u, t, integrator)
    look_ahead!(callback.condition, integrator)
    SciMLBase.derivative_discontinuity!(integrator, false)
end

"The keywords that the job's options come to, for a problem whose time has the type `T`."
function step_keywords(job::Job{R}, tspan::NTuple{2, T}) where {R, T}
    (; adaptive, maxiters, dt, dtmin, dtmax) = job.options
    span = abs(tspan[2] - tspan[1])
    # Rounding of dt or of the span is no reason for one more fixed step.
    dt, whole = R(dt), span / round(span / dt)
    dt = !adaptive && 0 < (whole - dt) * span <= 4 * eps(R) * dt * maximum(abs, tspan) ? whole : dt
    bounds = adaptive ? (; dtmin = T(dtmin), dtmax = T(direction_of(tspan) * min(dtmax, span))) : (;)
    return (; adaptive, maxiters, bounds..., (dt == 0 ? (;) : (; dt = T(direction_of(tspan) * min(dt, span))))...)
end

"""
Solve `prob` as trajectory `i` of `job`, and give SciML's solution. `slight` says that its motion may
be, and `unproven` that abstol is a default which no guide has tried.
"""
function integrate!(
        job::Job{R}, i, prob, alg; callback, abstol, heartbeat = Returns(nothing), slight = true, unproven = false, keywords...,
    ) where {R}
    options, method, T = job.options, mended(suited(prob, alg)), eltype(prob.tspan)
    grid, reltol = T.(save_times(job, i)), minimum(job.reltol)
    room = options.ragged ? options.room : typemax(Int)
    ahead = options.adaptive && nameof(parentmodule(typeof(method))) !== :Sundials ? reverse(grid) : []
    dog = Watchdog(job.cancel, heartbeat, floatmax(R), room, ahead, 0, nothing, 0.0, nothing)
    watching = SciMLBase.DiscreteCallback(dog, SciMLBase.terminate!; initialize = start_watching!, save_positions = (false, false))
    # Any odd multiplier gives each number a seed of its own. SciML takes 0 to mean no seed.
    seed = max(options.seed % UInt64 + (column(job.numbers, i)[1] % UInt64) * 0x9e3779b97f4a7c15, 1)
    noisy = prob isa SciMLBase.SDEProblem ? (; seed, drift_weight(method, T(reltol))...) : (;)
    integrator = SciMLBase.init(
        prob, method; callback = SciMLBase.CallbackSet(watching, callback), abstol, reltol = T(reltol),
        saveat = unique(grid), tstops = Vector{T}(listed(job.stops, i)), save_everystep = options.save_steps,
        save_start = true, save_end = true, dense = false, verbose = SILENT,
        step_keywords(job, prob.tspan)..., noisy..., keywords...,
    )
    mend!(method, integrator)
    # Other packages' integrators, like Sundials', have other fields.
    if options.adaptive && !(prob isa SciMLBase.SDEProblem) && integrator.opts isa OrdinaryDiffEqCore.DEOptions
        slight && (dog.swing = follow!(Swing(copy(integrator.u), integrator.opts.abstol, integrator.opts.reltol, unproven, 0.0), integrator))
        cut_first_step!(integrator)
    end
    is_running(integrator) && SciMLBase.solve!(integrator)
    length(integrator.sol.t) > room && (job.room[] = -1; job.cancel[] = true)
    report!(job, i, integrator, dog.failure)
    return integrator.sol
end

function report!(job::Job{R}, i, integrator, failure) where {R}
    sol = integrator.sol
    # A failed attempt is still in `u`.
    fine = SciMLBase.successful_retcode(sol) && all(isfinite, integrator.u)
    code = fine || !SciMLBase.successful_retcode(sol) ? sol.retcode : ReturnCode.Unstable
    code, t, u = something(failure, (code, integrator.t, fine ? integrator.u : integrator.uprev))
    if code == ReturnCode.DtLessThanMin && sol.prob isa SciMLBase.ODEProblem && !all(isfinite, slope(integrator, u, t))
        code = ReturnCode.Unstable
    end
    success = SciMLBase.successful_retcode(code)
    # Where it failed, the last row is its last good point.
    good = success ? length(sol.t) : count(s -> integrator.tdir * (s - t) < 0, sol.t)
    times = R[sol.t[1:good]; fill(t, !success)]
    counts = (number_of(code), sol.stats.naccept, sol.stats.nreject, sol.stats.nf)
    return store!(job, i, times, k -> flat(k <= good ? sol.u[k] : u), places(job, i, times, success), t, flat(u), counts)
end

"f at `u`, or a DAE's residual with the derivatives `du`."
function slope(integrator, u, t, du...)
    prob = integrator.sol.prob
    f = prob isa SciMLBase.DDEProblem ? integrator.f : prob.f   # which brings the history
    SciMLBase.isinplace(prob) || return f(du..., u, integrator.p, t)
    out = zero(u)
    f(out, du..., u, integrator.p, t)
    return out
end
