# The default for non-diagonal noise: Euler's rule for the noise and Heun's for the drift, in steps
# whose size is settled before the noise is drawn. No step is rejected, so no path is favoured.
# StochasticDiffEq's LambaEM, at these tolerances, gets caught in rejections and gives up.

struct Foresight{Processes} end

foresight(processes::Int) = Foresight{processes}()

mutable struct ForesightStepper{M, T}
    const abstol::T
    const key::UInt64
    dt::T
    accepted::Int
    evaluations::Int
end

function stepper(::Foresight{M}, job, f, problem::Problem{U, P, T}) where {M, U, P, T}
    key = path_key(job.options.seed, problem.number)
    return ForesightStepper{M, T}(minimum(problem.abstol), key, abs(problem.tspan[2] - problem.tspan[1]) / 100, 0, 0)
end

restart(s::ForesightStepper, job, f, u, t, stop, longest) = s
interpolates_well(::ForesightStepper) = true
statistics(s::ForesightStepper) = s.accepted, 0, s.evaluations

"The error in tolerances, from how f and g change over a step of one standard deviation."
function foreseen(s::ForesightStepper{M}, job, f, u, t, t1, drift, g) where {M}
    h = abs(t1 - t)
    spread = sqrt.(h * vec(sum(abs2, reshape(g, M, :); dims = 1)))
    # Away from zero, where a model's domain often ends.
    probe = u + (t1 - t) * drift + copysign.(spread, u)
    error = h * error_norm(f(probe, t1) - drift, t) + sqrt(h * M) * error_norm(noise(f, probe, t1) - g, t)
    s.evaluations += 1
    return error / 2 / (s.abstol + minimum(job.reltol) * max(error_norm(u, t), error_norm(probe, t)))
end

function advance(s::ForesightStepper{M}, job, f, u, t::T, target) where {M, T}
    options, stay = job.options, Line(t, t, u, u)
    drift, g = f(u, t), noise(f, u, t)
    finite(drift) && finite(g) || return s, UNSTABLE, stay
    s.accepted < options.maxiters || return s, MAX_ITERS, stay
    t1, error = t, T(Inf)
    while error > 1
        s.dt = min(s.dt, options.dtmax)
        s.dt >= max(2 * eps(T) * abs(t), options.dtmin) || return s, DT_LESS_THAN_MIN, stay
        t1 = before(f, t + f.direction * s.dt, target) ? t + f.direction * s.dt : target
        error = foreseen(s, job, f, u, t, t1, drift, g)
        error = isnan(error) ? T(Inf) : error
        wanted = abs(t1 - t) * clamp(T(0.8) / sqrt(error), T(0.1), T(2))
        s.dt = t1 == target && error <= 1 ? max(wanted, s.dt) : wanted
    end
    dW = [sqrt(abs(t1 - t)) * normal(T, s.key, s.accepted * M + k) for k in 1:M]
    euler = u + (t1 - t) * drift + reshape(g, M, :)' * dW
    u1 = euler + (t1 - t) / 2 * (f(euler, t1) - drift)
    finite(u1) || return s, UNSTABLE, stay
    s.accepted, s.evaluations = s.accepted + 1, s.evaluations + 2
    return s, RUNNING, Line(t, t1, u, u1)
end
