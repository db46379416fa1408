# One member of a traced ensemble as a SciML problem.
#
# It is in Float64 whatever the job's precision, which keeps SciML's clock from drifting. Its types
# do not depend on the model, so all models share the solvers that were compiled with the package.

"The `p` of the problem: the model's inputs, and what its callbacks remember."
Base.@kwdef mutable struct Member
    const outputs::Dict{Symbol, Output}
    const rhs::Output = outputs[:rhs]
    const data::Vector{Float64}
    const tspan::NTuple{2, Float64}
    const abstol::Vector{Float64}
    const reltol::Vector{Float64}
    const events::Matrix{Int32}
    const stops::Vector{Float64}
    const labels::Matrix{Int32}
    const firings::Vector{NTuple{3, Float64}} = fill((NaN, 0.0, 0.0), size(events, 2))   # see events.jl
    const positive::Vector{Int}
    const goes_back::Bool
    p::Vector{Float64}
    hold::Float64 = tspan[1]
    switch::Float64 = NaN   # the time of the next one
    t0::Float64 = tspan[1]  # where the step in hand began
    u0::Vector{Float64}
    const guess::Vector{Float64} = copy(u0)   # of the algebraic variables
    implicit::Bool = false
    integrator::Any = nothing
end

inputs(m::Member, t, extra = nothing) = Inputs(m.p, m.data, t, m.hold, Float64(direction_of(m.tspan)), extra)
evaluate(m::Member, name::Symbol, u, t, extra = nothing) = m.outputs[name](u, inputs(m, t, extra))::Vector{Float64}

rhs!(du, u, m, t) = (m.rhs.f(du, u, inputs(m, t)); nothing)
drift(u, m, t) = m.rhs(u, inputs(m, t))::Vector{Float64}
diffusion(u, m, t) = evaluate(m, :noise, u, t)
diffusion_matrix(u, m, t) = permutedims(reshape(diffusion(u, m, t), :, length(u)))
rate!(out, u, m, t) = (out .= finite_or_zero.(evaluate(m, :rate, u, t)); nothing)

function jacobian!(J, u, m, t)
    if haskey(m.outputs, :jacobian)
        m.outputs[:jacobian].f(J, u, inputs(m, t))
    else
        # A large model's Jacobian would take longer to compile than to differentiate.
        config = ForwardDiff.JacobianConfig(nothing, similar(u), u, ForwardDiff.Chunk{min(4, length(u))}())
        ForwardDiff.jacobian!(J, (du, v) -> rhs!(du, v, m, t), similar(u), u, config, Val(false))
    end
    J .= finite_or_zero.(J)
    return nothing
end

"Hold the model's switches on time as they are just after `t`, and give `u` its algebraic part."
function settled(m::Member, u, t)
    if haskey(m.outputs, :next_stop)
        next = only(evaluate(m, :next_stop, u, t))
        m.switch = direction_of(m.tspan) * (next - m.tspan[2]) < 0 ? next : NaN
        m.hold = t / 2 + (isnan(m.switch) ? m.tspan[2] : next) / 2
    end
    return constrained(m, u, t)
end

constrained(m::Member, u, t) = haskey(m.outputs, :constraint_step) ? consistent(m.outputs[:constraint_step], u, inputs(m, t), m.guess) : u

"The components whose equations may keep them from falling below 0. Fixed steps are left as they are."
function kept_positive(job, outputs)::Vector{Int}
    job.options.adaptive && haskey(outputs, :positive) || return []
    return outputs[:positive](Float64[], Inputs(Float64[], Float64[], 0.0, 0.0, 1.0, nothing))
end

"Those that the step in hand took below 0, though they would not leave it. Beyond, f can drain them on."
function strayed(m::Member, u, t)
    any(k -> u[k] < 0 <= m.u0[k], m.positive) || return ()
    fallen, held = filter(k -> u[k] < 0 <= m.u0[k], m.positive), copy(u)
    held[fallen] .= 0
    rates = drift(held, m, t)
    haskey(m.outputs, :mass) && (rates = rates .* evaluate(m, :mass, held, t)[1:(length(u) + 1):end])   # for its sign
    return filter(k -> direction_of(m.tspan) * rates[k] >= 0, fallen)
end

"The end of the step in hand, put back where it has passed a band or a barrier that it could not."
set_back(m::Member, u, t) = m.goes_back && t != m.t0 ? evaluate(m, :setback, u, t, [t - m.t0; m.u0]) : u

function problem(m::Member, noise::String, processes::Int)
    u0, n = copy(m.u0), length(m.u0)
    noise == "none" || return sde_problem(drift, noise == "general" ? diffusion_matrix : diffusion, noise, processes, u0, m.tspan, m)
    mass_matrix = haskey(m.outputs, :mass) ? reshape(evaluate(m, :mass, u0, m.tspan[1]), n, n) : I
    ode = SciMLBase.ODEFunction{true, SciMLBase.FullSpecialize}(rhs!; jac = jacobian!, tgrad = rate!, mass_matrix)
    return SciMLBase.ODEProblem{true}(ode, u0, m.tspan, m)
end

"""
Rows that are exchanged by size hand the rounding of a large component to a small one, whose abstol
is then out of reach. So the diagonal is kept unless it grows, which no change of units affects.
"""
function factored(A)
    if size(A, 1) <= 50   # beyond that, LAPACK is much quicker
        F = lu(A, NoPivot(); check = false)
        growth(k) = sum(j -> abs(F.factors[k, j] * F.factors[j, k]), 1:(k - 1); init = 0.0) / abs(A[k, k])
        issuccess(F) && all(k -> growth(k) < 1e4, axes(A, 1)) && return F
    end
    # SciML takes a failed solve for a step of zero. Dividing by the zero pivot rejects the step.
    G = lu!(A; check = false)
    return LU(G.factors, G.ipiv, zero(G.info))
end

"The method with those factors, unless it was given a linear solver."
function in_any_units(alg)
    alg isa OrdinaryDiffEqCore.OrdinaryDiffEqAlgorithm && hasproperty(alg, :linsolve) && alg.linsolve === nothing || return alg
    return SciMLBase.remake(alg; linsolve = LinearSolve.GenericFactorization(factored))
end
in_any_units(alg::OrdinaryDiffEqCore.CompositeAlgorithm) = OrdinaryDiffEqCore.CompositeAlgorithm(map(in_any_units, alg.algs), alg.choice_function)

function solve_member!(job::Job{T}, i, outputs, alg, noise::String, processes::Int) where {T}
    given, tspan = Float64.(column(job.u0, i)), Float64.(span_of(job, i))
    m = Member(;
        outputs, data = vec(job.data), tspan, abstol = column(job.abstol, i), reltol = vec(job.reltol), job.events,
        stops = listed(job.stops, i), labels = reshape(column(job.labels, i), 2, :), p = column(job.p, i), u0 = given,
        positive = kept_positive(job, outputs), goes_back = job.options.adaptive && haskey(outputs, :setback),
    )
    m.u0 = settled(m, given, tspan[1])
    if !all(isfinite, m.u0)
        code = number_of(all(isfinite, given) ? ReturnCode.InitialFailure : ReturnCode.Unstable)
        return store!(job, i, T[tspan[1]], Returns(given), places(job, i, T[tspan[1]], false), tspan[1], given, (code, 0, 0, 0))
    end
    # Implicit methods hand reltol on to their linear solver, which takes one number.
    each = !allequal(m.reltol) && noise == "none" && alg !== nothing && !traits(alg)[4]
    own = noise == "none" ? (; initializealg = SciMLBase.NoInit(), isoutofdomain = is_rejected) : (;)
    prob = problem(m, noise, processes)
    integrate!(
        job, i, prob, in_any_units(suited(prob, alg)); callback = callbacks(m), abstol = copy(m.abstol), internalnorm = error_norm,
        # The guide gives its steps to a member that hardly moves, unless an implicit method damps the swing unseen.
        slight = !isempty(m.stops) || alg !== nothing && traits(alg)[4],
        # A lowered abstol can be out of reach at a jump in f, which is no reason to fail.
        force_dtmin = haskey(outputs, :switches) && job.options.dtmin == 0, own..., (each ? (; m.reltol) : (;))...,
    )
    return nothing
end
