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

"""
Whether a step must be taken again, given the model's `edges` at its ends and its error estimate.
That assumes a smooth f, and is about a hundred times too small across a kink or a steep rise.
"""
@inline is_underrated(before, after, estimate) = 100 * estimate > 1 && any(@. (before * after < 0) & (abs(before - after) > 4))

"An infinite slope, as of sqrt at 0, only costs an implicit method some accuracy if it is left out."
@inline finite_or_zero(x) = ifelse(isfinite(x), x, zero(x))

"""
Newton's method on the algebraic equations of a singular mass matrix. It gives NaN if it fails.
As in the built-in engine, it first tries to keep each sign, for up to `holds` steps.
"""
function consistent(step::Output, guess::Vector{T}, x::Inputs; holds = 12) where {T}
    u, before, previous, held, stalls = guess, guess, T(Inf), 0, 0
    for _ in 1:1000
        change, size = step(u, x)::Vector{T}, maximum(abs, u)
        if !all(isfinite, change)   # The last step went too far, so half of it is taken back.
            u = (u + before) / 2
            continue
        end
        crosses = @. (u != 0) & (change / u > 1 + T(1e-6)) & (abs(change) > eps(T) * size)
        share = holds > 0 && any(crosses) ? T(0.99) * minimum((u ./ change)[crosses]) : one(T)
        share < 1 && (held += 1) == holds && return consistent(step, guess, x; holds = 0)
        u, before = u - share * change, u
        # It has settled when rounding keeps a small move from getting any smaller.
        move = maximum(@. abs(change) / (abs(u) + floatmin(T)))
        small = share == 1 && sum(abs, change) <= sqrt(eps(T)) * size
        stalls += stalled = small && move >= previous
        (stalled && (move <= sqrt(eps(T)) || stalls > 6) || small && move <= eps(T)^2) && return u
        previous = move
    end
    return fill(T(NaN), length(u))
end
