# EM and SIEA in fixed steps. DiffEqGPU has them only as whole kernels, which cannot end a step on
# a given time and draw from a generator that belongs to the thread, so they are written here.

"`Kind` is `:scalar`, `:diagonal` or `:general`; a general `noise` is row-major, as in Python."
struct FixedNoise{Name, Kind, Processes} end

FixedNoise(name, kind, processes) = FixedNoise{Symbol(name), Symbol(kind), processes}()

struct NoiseStepper{M}
    method::M
    key::UInt64
    accepted::Int
end

"The output function of SplitMix64 (Steele, Lea and Flood, 2014)."
@inline function mix(x::UInt64)
    x = (x ⊻ (x >> 30)) * 0xbf58476d1ce4e5b9
    x = (x ⊻ (x >> 27)) * 0x94d049bb133111eb
    return x ⊻ (x >> 31)
end

@inline draw(key::UInt64, count::Integer) = mix(key + (count % UInt64) * 0x9e3779b97f4a7c15)
@inline path_key(seed, number) = draw(mix(seed % UInt64), number + 1)

"Box and Muller's transform of two draws."
@inline function normal(::Type{T}, key, count) where {T}
    radius, angle = draw(key, 2count) >> 11, draw(key, 2count + 1) >> 11
    return sqrt(-2 * log(min(T(radius + 1) * T(0x1p-53), one(T)))) * cospi(T(angle) * T(0x1p-52))
end

@inline generate(f, ::SVector, ::Val{N}) where {N} = SVector(ntuple(f, Val(N)))
generate(f, ::Vector, ::Val{N}) where {N} = map(f, 1:N)

@inline diffused(::FixedNoise, g, dW) = g .* dW
@inline diffused(::FixedNoise{:EM, :general, M}, g::SVector{L}, dW) where {M, L} =
    SMatrix{M, L ÷ M}(g)' * dW
diffused(::FixedNoise{:EM, :general, M}, g::Vector, dW) where {M} = reshape(g, M, :)' * dW

@inline noise(f::Field, u, t) = f.system.noise(u, inputs(f, t))

@inline function noisy_step(method::FixedNoise{:EM}, f, u, t0, t1, dW)
    return u + (t1 - t0) * f(u, t0) + diffused(method, noise(f, u, t0), dW)
end

"Tocino and Vigo-Aguiar, SIAM Journal on Scientific Computing 24 (2002)."
@inline function noisy_step(::FixedNoise{:SIEA}, f, u, t0, t1, dW)
    h = t1 - t0
    root, k0, g0 = sqrt(abs(h)), f(u, t0), noise(f, u, t0)
    euler = u + h * k0
    k1 = f(euler + g0 .* dW, t1)
    above, below = noise(f, euler + root * g0, t1), noise(f, euler - root * g0, t1)
    return @. u + h * (k0 + k1) / 2 + (2 * g0 + above + below) * dW / 4 +
        (above - below) * (dW * dW - abs(h)) / (4 * root)
end

struct Line{T, U}
    t0::T
    t1::T
    u0::U
    u1::U
end

(c::Line)(t) = c.u0 + (t - c.t0) / (c.t1 - c.t0) * (c.u1 - c.u0)

@inline stepper(method::FixedNoise, job, f, problem) =
    NoiseStepper(method, path_key(job.options.seed, problem.number), 0)
@inline restart(s::NoiseStepper, job, f, u, t, stop, longest) = s
@inline interpolates_well(::NoiseStepper) = true
@inline statistics(s::NoiseStepper{<:FixedNoise{Name}}) where {Name} =
    s.accepted, 0, s.accepted * (Name === :EM ? 1 : 2)

@inline function advance(s::NoiseStepper{FixedNoise{Name, Kind, M}}, job, f, u, t::T, target) where {Name, Kind, M, T}
    root = sqrt(abs(target - t))
    dW = generate(k -> root * normal(T, s.key, s.accepted * M + k), u, Val(M))
    curve = Line(t, target, u, noisy_step(s.method, f, u, t, target, dW))
    s.accepted >= job.options.maxiters && return s, MAX_ITERS, curve
    finite(curve.u1) || return s, UNSTABLE, curve
    return NoiseStepper(s.method, s.key, s.accepted + 1), RUNNING, curve
end
