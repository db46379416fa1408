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
Meet the algebraic equations of a singular mass matrix, or give NaN. It makes the same tries as the
built-in engine's `Constraints`, which has the reasons. `step` gives Newton's step, the imbalance, and
the places of the algebraic variables.
"""
function consistent(step::Output, state::Vector{T}, x::Inputs, guess = state) where {T}
    slots = Int.(step(state, x)[(length(state) + 2):end])
    anew = setindex!(copy(state), guess[slots] .* (1 .+ nudges(T, slots)), slots)
    for start in (state, anew), (k, rise) in enumerate((100, Inf, 1 - 1e-6))
        u, held = newton(step, start, x, slots, k == 1, T(rise))
        all(isfinite, u) || continue
        start === state && held + k > 1 && any(@. abs(u) < eps(T) * abs(state)) || return u
        other, _ = newton(step, anew, x, slots, true, T(100))
        return all(isfinite, other) ? other : u
    end
    return fill(T(NaN), length(state))
end

nudges(T, slots) = T(3e-4) * (5 * (slots .- 1) .% 8 .+ 1)

function newton(step::Output, u::Vector{T}, x::Inputs, slots, keeps_signs, rise) where {T}
    before, previous, allowed, held, stalls = u, T(Inf), T(Inf), 0, 0
    for count in 1:1000
        found, size = step(u, x)::Vector{T}, maximum(abs, u)
        change, imbalance = found[1:length(u)], found[length(u) + 1]
        if !all(isfinite, change) || imbalance > allowed   # Half of the last step is taken back.
            count == 1 && imbalance == 0 && return u, held
            u = (u + before) / 2
            count == 1 && (u[slots] .+= nudges(T, slots) * (size > 0 ? size : 1))
            continue
        end
        crosses = @. (u != 0) & (change / u > 1 + T(1e-6)) & (abs(change) > eps(T) * size)
        share = keeps_signs && any(crosses) ? T(0.99) * minimum((u ./ change)[crosses]) : one(T)
        share < 1 && (held += 1) == 12 && break
        u, before = u - share * change, u
        # It has settled when rounding keeps a small move from getting any smaller.
        move, short = maximum(@. abs(change) / (abs(u) + floatmin(T))), sum(abs, change) <= sqrt(eps(T)) * size
        small = share == 1 && short
        stalls += stalled = small && move >= previous
        (stalled && (move <= sqrt(eps(T)) || stalls > 6) || small && move <= eps(T)^2) && return u, held
        previous, allowed = move, short ? T(Inf) : min(imbalance * rise, max(imbalance, sqrt(floatmax(T))))
    end
    return fill(T(NaN), length(u)), held
end
