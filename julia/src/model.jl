# A model is a set of generated functions, each of the form `name(out, u, x::Inputs)`.

Op.plain(x::ForwardDiff.Dual) = Op.plain(ForwardDiff.value(x))
@inline Op.scratch(out::MVector, ::Val{N}) where {N} = MVector{N, eltype(out)}(undef)
Op.erf(x) = SpecialFunctions.erf(x)
Op.erfc(x) = SpecialFunctions.erfc(x)
Op.lgamma(x) = first(SpecialFunctions.logabsgamma(x))
function Op.gamma(x)
    v = Op.plain(x)
    return v < 0 && v == floor(v) ? Op.nan(x) : SpecialFunctions.gamma(x)
end

"A generated function behind one dynamic call, so that all models share a compiled solver."
struct Output
    f::Any
    length::Int
end

"Evaluate generated source, which ends in a named tuple of `(function, length)`."
function define(source::String)
    home = Module(:Model)
    Core.eval(home, :(const Op = $Op))
    return Dict{Symbol, Output}(name => Output(x...) for (name, x) in pairs(include_string(home, source, "traced model")))
end

"All that a generated function reads, apart from the state."
struct Inputs{P, D, S, T, E}
    p::P
    data::D
    t::S
    hold::T
    direction::T
    extra::E
end

function (output::Output)(u, x::Inputs)
    out = similar(u, output.length)
    output.f(out, u, x)
    return out
end

"An infinite slope, as of sqrt at 0, only costs an implicit method some accuracy if it is left out."
@inline finite_or_zero(x) = ifelse(isfinite(x), x, zero(x))

"Newton's method on the algebraic equations of a singular mass matrix. It gives NaN if it fails."
function consistent(step::Output, u::Vector{T}, x::Inputs) where {T}
    previous = T(Inf)
    for _ in 1:100
        change = step(u, x)::Vector{T}
        u -= change
        move, size = sum(abs, change), maximum(abs, u)
        # It has settled when rounding keeps a small move from getting any smaller.
        stalled = previous <= move <= sqrt(eps(T)) * size
        isfinite(move) && (stalled || move <= eps(T)^2 * size) && return u
        previous = move
    end
    return fill(T(NaN), length(u))
end
