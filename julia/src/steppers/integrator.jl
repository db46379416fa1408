# Any method of OrdinaryDiffEq or StochasticDiffEq, with its own step control, on `Vector`s.

"A method, with `processes` Wiener processes of a `noise` kind, or `:none`."
struct SciMLMethod{A}
    alg::A
    noise::Symbol
    processes::Int
end

"The `p` of the SciML problem. The driver changes the field at stops and events."
mutable struct Current{F}
    field::F
end

function evaluate!(out, output::Dynamic, u, current::Current, t)
    output.f(out, u, inputs(current.field, t))
    return nothing
end

rhs!(du, u, current, t) = evaluate!(du, current.field.system.rhs, u, current, t)
noise!(du, u, current, t) = evaluate!(du, current.field.system.noise, u, current, t)
noise_matrix!(du, u, current, t) = (du .= reshape(noise(current.field, u, t), size(du, 2), :)'; nothing)

function rate!(out, u, current, t)
    evaluate!(out, current.field.system.rate, u, current, t)
    out .= finite_or_zero.(out)
    return nothing
end

function jacobian!(J, u, current, t)
    if current.field.system.jacobian === nothing
        # A large model's Jacobian would take longer to compile than to differentiate.
        ForwardDiff.jacobian!(J, (du, v) -> rhs!(du, v, current, t), similar(u), u, jacobian_config(u), Val(false))
    else
        evaluate!(J, current.field.system.jacobian, u, current, t)
    end
    J .= finite_or_zero.(J)
    return nothing
end

jacobian_config(u) = ForwardDiff.JacobianConfig(nothing, similar(u), u, ForwardDiff.Chunk{min(4, length(u))}())

# SciML gives up on a NaN error estimate. A huge one only rejects the step.
error_norm(x::Number, t) = abs(Op.plain(x))
function error_norm(v::AbstractArray, t)
    norm = sqrt(sum(x -> abs2(Op.plain(x)), v) / length(v))
    return isfinite(norm) ? norm : sqrt(floatmax(norm))
end

function sciml_problem(method::SciMLMethod, f::Field, u, tspan::Tuple{T, T}) where {T}
    Full = SciMLBase.FullSpecialize
    if method.noise === :none
        n, mass = length(u), f.system.mass
        mass_matrix = mass === nothing ? I : reshape(mass(u, inputs(f, tspan[1])), n, n)
        ode = SciMLBase.ODEFunction{true, Full}(rhs!; jac = jacobian!, tgrad = rate!, mass_matrix)
        return SciMLBase.ODEProblem{true}(ode, copy(u), tspan, Current(f))
    end
    general = method.noise === :general
    sde = SciMLBase.SDEFunction{true, Full}(rhs!, general ? noise_matrix! : noise!)
    noise_rate_prototype = general ? zeros(T, length(u), method.processes) : nothing
    noise = method.noise === :scalar ? DiffEqNoiseProcess.WienerProcess(tspan[1], zero(T), zero(T)) : nothing
    return SciMLBase.SDEProblem{true}(sde, copy(u), tspan, Current(f); noise, noise_rate_prototype)
end

"The integrator is made at the first restart, since effects at the start may change everything."
mutable struct IntegratorStepper{M, P}
    const method::M
    const problem::P
    integrator::Any
    stochastic::Bool
    earlier::NTuple{3, Int}   # the statistics of integrators that were given up
end

stepper(method::SciMLMethod, job, f, problem) =
    IntegratorStepper(method, problem, nothing, method.noise !== :none, (0, 0, 0))

function start!(s::IntegratorStepper, job, f::Field, u, t, stop, abstol, dt)
    options = job.options
    s.earlier = statistics(s)
    prob = sciml_problem(s.method, f, u, (t, s.problem.tspan[2]))
    limits = options.adaptive ? (options.dtmin, f.direction * min(options.dtmax, abs(prob.tspan[2] - t))) :
        (zero(t), f.direction * floatmax(t))
    common = (;
        options.adaptive, abstol, reltol = relative(s.method.alg, vec(job.reltol)), dtmin = limits[1], dtmax = limits[2],
        maxiters = options.maxiters - s.earlier[1] - s.earlier[2], tstops = [stop],
        save_everystep = false, save_start = false, save_end = false, dense = false,
        internalnorm = error_norm, verbose = SILENT,
    )
    first = dt == 0 ? (;) : (; dt = f.direction * min(dt, abs(stop - t)))
    own = s.stochastic ? (; seed = seed_of(options.seed, s.problem.number), drift_weight(s.method.alg, minimum(job.reltol))...) :
        (; calck = true, initializealg = SciMLBase.NoInit())
    s.integrator = Base.invokelatest(SciMLBase.init, prob, s.method.alg; common..., first..., own...)
    return s
end

# Implicit methods hand reltol on to their linear solver, which takes one number.
relative(alg, reltol) = allequal(reltol) || traits(alg)[4] ? minimum(reltol) : reltol

# These methods take the drift's whole increment for its error, which is at most about its square.
# Unweighted, a step could change the state by no more than reltol.
drift_weight(::Union{StochasticDiffEq.SOSRI, StochasticDiffEq.SRIW1}, reltol) = (; delta = sqrt(max(reltol, eps(reltol))))
drift_weight(alg, reltol) = (;)

const SILENT = DiffEqBase.DEVerbosity(DiffEqBase.SciMLLogging.None())

function restart(s::IntegratorStepper, job, f, u, t, stop, longest)
    s.integrator === nothing && return start!(s, job, f, u, t, stop, copy(s.problem.abstol), job.options.dt)
    resume!(s.integrator, s.stochastic, f, u, t, longest)
    return s
end

function resume!(integrator, stochastic, f, u, t, longest)
    SciMLBase.change_t_via_interpolation!(integrator, t)
    changed = integrator.u != u || integrator.p.field !== f
    integrator.p.field = f
    integrator.u .= u
    if changed && !stochastic
        # In this order, the slope is evaluated again and a multistep method drops its history.
        SciMLBase.reeval_internals_due_to_modification!(integrator, false)
        SciMLBase.derivative_discontinuity!(integrator, true)
    end
    if integrator.opts.adaptive && longest < abs(integrator.dtpropose)
        SciMLBase.set_proposed_dt!(integrator, f.direction * longest)
    end
    return nothing
end

struct IntegratorCurve{T}
    integrator::Any
    t0::T
    t1::T
    u1::Vector{T}
end

(c::IntegratorCurve{T})(t) where {T} = c.integrator(t)::Vector{T}

function advance(s::IntegratorStepper, job, f, u, t::T, target) where {T}
    code, curve = step!(s.integrator, t, target)::Tuple{Int32, IntegratorCurve{T}}
    lowered = any(<(T(PLAIN_ABSTOL)), s.problem.abstol)
    if code in (DT_LESS_THAN_MIN, UNSTABLE) && lowered && job.options.adaptive && !s.stochastic
        # A lowered abstol can be out of reach at a jump in f, which is no reason to fail.
        abstol = s.problem.abstol .+ T(PLAIN_ABSTOL)
        start!(s, job, f, u, t, target, abstol, max(64 * eps(t), job.options.dtmin))
        code, curve = step!(s.integrator, t, target)::Tuple{Int32, IntegratorCurve{T}}
        s.integrator.opts.abstol .= s.problem.abstol
    end
    return s, code == DT_LESS_THAN_MIN && !finite(f(u, t)) ? UNSTABLE : code, curve
end

function step!(integrator, t::T, target) where {T}
    if !SciMLBase.has_tstop(integrator) || SciMLBase.first_tstop(integrator) > integrator.tdir * target
        SciMLBase.add_tstop!(integrator, target)
    end
    if !integrator.opts.adaptive
        SciMLBase.set_proposed_dt!(integrator, target - t)
        integrator.iter == 0 && (integrator.dt = target - t)
    end
    SciMLBase.step!(integrator)
    retcode = integrator.sol.retcode
    code = retcode in (ReturnCode.Default, ReturnCode.Success) ? RUNNING : code_of(retcode)
    code == RUNNING && !finite(integrator.u) && (code = UNSTABLE)
    return code, IntegratorCurve{T}(integrator, t, integrator.t, copy(integrator.u))
end

# An implicit method's steps can be far longer than its interpolant is good for.
interpolates_well(s::IntegratorStepper) = s.stochastic || !implicit_now(s.method.alg, s.integrator)::Bool

implicit_now(alg, integrator) = OrdinaryDiffEqCore.isimplicit(alg)
implicit_now(::OrdinaryDiffEqCore.CompositeAlgorithm, integrator) = integrator.cache.current > 1

statistics(s::IntegratorStepper) =
    s.integrator === nothing ? s.earlier : s.earlier .+ counted(s.integrator)::NTuple{3, Int}

counted(integrator) = (integrator.stats.naccept, integrator.stats.nreject, integrator.stats.nf)
