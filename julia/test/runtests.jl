# Run with `julia --project=<the environment> julia/test/runtests.jl`, after `install --add JLArrays`.
# The Python tests, in tests/julia, cover the engine's behaviour as users see it.

using BridgeEngine, JLArrays, Test

const B = BridgeEngine

include("operations.jl")

const RATES, TIMES = [0.5, 1.0, NaN, 2.0], [0.0, 0.3, 1.0]

function check(T, together; set_aside)
    job = B.example_job(T, RATES, TIMES)
    B.run!(job, B.DECAY, B.named("Tsit5"), "none", 0, together, 2)
    @test B.CODES[job.counts[1, :] .+ 1] == (:Success, :Success, :Unstable, :Success)
    @test job.saved[:, [1, 2, 4]] ≈ exp.(-TIMES * RATES[[1, 2, 4]]') rtol = 2.0e-3
    @test all(isnan, job.saved[2:end, 3])
    @test B.set_aside(job) == set_aside
end

@testset "in $T" for T in (Float32, Float64)
    check(T, nothing; set_aside = 0)
    @testset "$name on $backend" for (way, name) in ((B.Kernel, "GPUTsit5"), (B.Kernel, "GPURodas5P"), (B.Stacked, "Tsit5")),
            backend in (B.CPU(), JLBackend())
        check(T, (way, B.named(name), backend); set_aside = 1)
    end
end

@testset "flat rows" begin
    value = (a = [1.0 2.0; 3.0 4.0], name = "x", z = (5.0 + 6.0im, B.partition(([7.0], [8.0]))))
    @test B.flat(value) == 1:8
    @test B.shaped(value, B.flat(value)) == value
end
