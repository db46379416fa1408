# Run with `julia --project=<the environment> julia/test/runtests.jl`. The Python tests, in
# tests/julia, cover the engine's behaviour as users see it.

using BridgeEngine, JLArrays, StaticArrays, Test
import DiffEqGPU, OrdinaryDiffEqTsit5

const B = BridgeEngine

include("operations.jl")

const DECAY = B.define("""
    rhs(out, u, x) = (out[1] = -x.p[1] * u[1]; nothing)
    jacobian(out, u, x) = (out[1] = -x.p[1]; nothing)
    rate(out, u, x) = (out[1] = 0; nothing)
    (rhs = (rhs, 1), jacobian = (jacobian, 1), rate = (rate, 1))
""")

const RATES, TIMES = [0.5, 1.0, NaN, 2.0], [0.0, 0.3, 1.0]

decay_job(T) = B.example_job(T, RATES, TIMES)

function check(job)
    @test job.counts[1, :] == [B.SUCCESS, B.SUCCESS, B.UNSTABLE, B.SUCCESS]
    rows, good = reshape(job.rows, 3, 4), [1, 2, 4]
    @test rows[:, good] ≈ exp.(-TIMES * RATES[good]') rtol = 2e-3
    @test all(isnan, rows[2:end, 3])
end

@testset "$(nameof(typeof(alg))) in $T" for T in (Float32, Float64), alg in (DiffEqGPU.GPUTsit5(), DiffEqGPU.GPURodas5P())
    system, job = B.system(DECAY, true), decay_job(T)
    batch = B.problems(job, B.sizes(job, system)...)
    @test isbitstype(eltype(batch)) && isbits(system)
    for place in (2, JLBackend())
        fresh = decay_job(T)
        B.run!(fresh, system, alg, place)
        check(fresh)
    end
end

@testset "in place" begin
    job = decay_job(Float64)
    B.run!(job, B.system(DECAY, false), B.sciml_method(OrdinaryDiffEqTsit5.Tsit5(), "none", 0), 2)
    check(job)
end

@testset "flat rows" begin
    value = (a = [1.0 2.0; 3.0 4.0], name = "x", z = (5.0 + 6.0im, B.partition(([7.0], [8.0]))))
    @test B.flat(value) == 1:8
    @test B.shaped(value, B.flat(value)) == value
end

@testset "normal draws" begin
    draws = [B.normal(Float64, B.path_key(1, path), step) for path in 0:299, step in 1:300]
    moment(k) = sum(x -> x^k, draws) / length(draws)
    @test moment.(1:4) ≈ [0, 1, 0, 3] atol = 0.1
    @test abs(sum(draws[2:end, :] .* draws[1:(end - 1), :])) / length(draws) < 0.015
end
