# For tests/julia/test_source.py: evaluate k.jl at the points in k.in, into k.out. It needs no package.

include("../src/operations.jl")

# Julia's own C library stands in for SpecialFunctions.
Op.erf(x::Float64) = ccall((:erf, Base.Math.libm), Float64, (Float64,), x)
Op.erfc(x::Float64) = ccall((:erfc, Base.Math.libm), Float64, (Float64,), x)
Op.gamma(x::Float64) = ccall((:tgamma, Base.Math.libm), Float64, (Float64,), x)
Op.lgamma(x::Float64) = ccall((:lgamma, Base.Math.libm), Float64, (Float64,), x)

function evaluate(stem, T)
    (f, outputs), = include("$stem.jl")
    numbers = reinterpret(Float64, read("$stem.in"))
    count, n, m, size = Int.(numbers[1:4])
    data, rows = T.(numbers[5:(4 + size)]), reshape(T.(numbers[(5 + size):end]), n + m + 1, count)
    open("$stem.out", "w") do file
        for row in eachcol(rows)
            out, t = Vector{T}(undef, outputs), row[end]
            x = (; p = row[(n + 1):(n + m)], data, t, hold = t, direction = one(T))
            Base.invokelatest(f, out, row[1:n], x)
            write(file, Float64.(out))
        end
    end
end

folder, cases, real = ARGS
for k in 0:(parse(Int, cases) - 1)
    evaluate(joinpath(folder, string(k)), real == "Float32" ? Float32 : Float64)
end
