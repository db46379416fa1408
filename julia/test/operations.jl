# These need no package.

using Test

include("../src/operations.jl")

@testset "domain errors give NaN" begin
    @test all(isnan, (Op.sqrt(-1.0), Op.log(-1.0), Op.asin(2.0), Op.sin(Inf), Op.pow(-8.0, 0.5)))
    @test Op.sqrt(-1.0f0) isa Float32
    @test Op.pow(-2.0, 3.0) == -8
end

@testset "remainders take the divisor's sign" begin
    @test (Op.mod(-1.0, 3.0), Op.mod(1.0, -3.0)) == (2, -2)
    @test Op.floordiv(1.0, 0.1) == 9
end

@testset "tables" begin
    table = Op.Span([9.0, 1.0, 2.0, 2.0, 9.0], 1, 3)
    @test Op.load.(Ref(table), [-1.0, NaN, 1.9, 7.0]) == [1, 1, 2, 2]
    @test (Op.search(table, 2.0, Op.lt), Op.search(table, 2.0, Op.le)) == (1, 3)
end

@testset "a solve pivots" begin
    @test Op.solve!(zeros(2), zeros(4), [0.0, 1, 2, 1], [3.0, 5], 2, 1) == [1, 3]
    @test all(isnan, Op.solve!(zeros(2), zeros(4), ones(4), ones(2), 2, 1))
end
