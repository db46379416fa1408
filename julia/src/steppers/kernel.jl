# Step control around DiffEqGPU's methods.

struct KernelStepper{A, U, T}
    alg::A
    abstol::U
    reltol::U
    slope::U
    dt::T               # 0 until the first step has been chosen
    previous::Float32   # log2 of the last accepted squared error
    accepted::Int
    rejected::Int
end

@inline function stepper(alg::DiffEqGPU.GPUODEAlgorithm, job, f, problem)
    reltol = part(job.reltol, 0, problem.u0)
    return KernelStepper(alg, problem.abstol, reltol, problem.u0, job.options.dt, -8.0f0, 0, 0)
end

@inline statistics(s::KernelStepper) =
    s.accepted, s.rejected, (s.accepted + s.rejected) * evaluations(s.alg) + 2

# An implicit method's steps can be far longer than its interpolant is good for, and in Float32
# Vern9's large coefficients cancel.
@inline interpolates_well(s::KernelStepper{A, U, T}) where {A, U, T} =
    !(A <: DiffEqGPU.GPUODEImplicitAlgorithm || (A <: DiffEqGPU.GPUVern9 && T === Float32))

# The bits of a Float32 are a piecewise linear logarithm, which is plenty for a step size.
@inline rough_log2(x) = muladd(Float32(reinterpret(Int32, Float32(x))), 2.0f0^-23, -127.0f0)
@inline rough_exp2(x) = reinterpret(Float32, unsafe_trunc(Int32, muladd(x, 2.0f0^23, 127 * 2.0f0^23)))

@inline mean_square(v) = sum(abs2, v) / length(v)

"Hairer, Norsett and Wanner, Solving Ordinary Differential Equations I, section II.4."
function first_step(s::KernelStepper, f::Field, u, slope, t::T, room) where {T}
    weight = inv.(s.abstol .+ abs.(u) .* s.reltol)
    size, rate = mean_square(u .* weight), mean_square(slope .* weight)
    guess = size > T(1e-10) && T(1e-10) < rate < Inf32 ? sqrt(size / rate) / 100 : T(1e-6)
    h = min(max(guess, T(1e-12) * min(room, one(T))), room / 2)
    bend = mean_square((f(u + f.direction * h * slope, t + f.direction * h) - slope) .* weight / h)
    steepest = max(bend, rate) * T(1e4)
    fitted = isnan(steepest) ? h : T(rough_exp2(rough_log2(steepest) / (-2 * error_order(s.alg))))
    return min(fitted, 200 * h)
end

@inline function restart(s::KernelStepper, job, f, u, t, stop, longest)
    slope = f(u, t)
    dt = s.dt == 0 ? first_step(s, f, u, slope, t, min(abs(stop - t), job.options.dtmax)) : s.dt
    return KernelStepper(s.alg, s.abstol, s.reltol, slope, min(dt, longest), s.previous, s.accepted, s.rejected)
end

"A PI controller (Hairer and Wanner, Solving Ordinary Differential Equations II, IV.2)."
@inline function step_factor(now, previous, order)
    change = muladd(now, -0.425f0 / order, muladd(previous, 0.1f0 / order, log2(0.8f0)))
    return rough_exp2(clamp(change, log2(0.2f0), log2(10.0f0)))
end

@inline function advance(s::KernelStepper, job, f, u, t::T, target) where {T}
    options = job.options
    dt, rejected, slack = s.dt, s.rejected, zero(T)
    shortest = max(2 * eps(T) * abs(t), options.dtmin)
    while true
        dt = dt > options.dtmax ? options.dtmax : dt
        dt = dt > shortest ? dt : shortest
        t1 = muladd(f.direction, dt, t)
        t1 = options.adaptive && before(f, t1, target) ? t1 : target
        curve, estimate, slope = attempt(s.alg, f, u, s.slope, t, t1)
        size = map((a, b) -> ifelse(abs(a) > abs(b), abs(a), abs(b)), u, curve.u1)
        error = mean_square(estimate ./ (s.abstol .+ slack .+ size .* s.reltol))
        error = !finite(curve.u1) ? T(NaN) : options.adaptive ? error : zero(T)
        now = rough_log2(error < T(1e30) ? error : T(1e30))
        wanted = min(abs(t1 - t), dt) * step_factor(now, s.previous, error_order(s.alg))
        code = RUNNING
        if s.accepted + rejected >= options.maxiters
            code = MAX_ITERS
        elseif error <= 1
            # A step that its target cut short says little about the next.
            dt = t1 == target ? max(wanted, dt) : wanted
            previous = max(now, -26.0f0)
            return KernelStepper(s.alg, s.abstol, s.reltol, slope, dt, previous, s.accepted + 1, rejected), code, curve
        else
            rejected += 1
            if !options.adaptive || (dt <= shortest && slack > 0)
                code = isnan(error) ? UNSTABLE : DT_LESS_THAN_MIN
            end
            # A lowered abstol can be out of reach at a jump in f, which is no reason to fail.
            slack = dt <= shortest ? T(PLAIN_ABSTOL) : slack
            dt = wanted
        end
        code == RUNNING && continue
        return KernelStepper(s.alg, s.abstol, s.reltol, s.slope, dt, s.previous, s.accepted, rejected), code, curve
    end
end
