# Users' states and parameters as Julia values, to and from the flat rows that Python uses:
# row-major, with two slots for a complex number and none for what is not a number.

"A Python dict. SciML would take an `AbstractDict` for a map of symbolic parameters."
struct Keyed
    keys::Vector{Any}
    entries::Dict{Any, Any}
end

Base.getindex(d::Keyed, key) = d.entries[key]
Base.setindex!(d::Keyed, value, key) = (d.entries[key] = value)
Base.haskey(d::Keyed, key) = haskey(d.entries, key)
Base.get(d::Keyed, key, default) = get(d.entries, key, default)
Base.keys(d::Keyed) = d.keys
Base.values(d::Keyed) = Any[d[key] for key in d.keys]

const Parts = Union{Tuple, NamedTuple, Keyed, Vector{Any}}

flat(x::Vector{<:Real}) = x
flat(x::Real) = [x]
flat(x::Complex) = [real(x), imag(x)]
flat(x::AbstractArray{<:Real}) = vec(permutedims(Array(x), ndims(x):-1:1))
flat(x::AbstractArray{<:Complex}) = [f(z) for z in vec(permutedims(x, ndims(x):-1:1)) for f in (real, imag)]
flat(x::RecursiveArrayTools.ArrayPartition{<:Real}) = flat(x.x)
flat(x::RecursiveArrayTools.ArrayPartition{<:Complex}) = flat(x.x)
flat(x::Parts) = reduce(vcat, (flat(part) for part in values(x)); init = Bool[])
flat(_) = Bool[]

"A value laid out as `like` is, from the slots that `take()` gives one by one."
rebuild(::Real, take) = take()
rebuild(::Complex, take) = complex(take(), take())
rebuild(like::Union{Tuple, NamedTuple}, take) = map(part -> rebuild(part, take), like)
rebuild(like::Vector{Any}, take) = Any[rebuild(part, take) for part in like]
rebuild(like::Keyed, take) = dictionary(keys(like), Any[rebuild(part, take) for part in values(like)])
rebuild(like::RecursiveArrayTools.ArrayPartition{<:Number}, take) = partition(rebuild(like.x, take))
rebuild(like, take) = like
function rebuild(like::AbstractArray{<:Number}, take)
    entries = [rebuild(x, take) for x in vec(like)]
    return permutedims(reshape(entries, reverse(size(like))), ndims(like):-1:1)
end

function shaped(like, row)
    slots = Iterators.Stateful(row)
    return rebuild(like, () -> popfirst!(slots))
end

shaped(::Vector{<:Real}, row::Vector) = row

# How Python builds such values.
dense(array) = Array(array)
partition(parts) = RecursiveArrayTools.ArrayPartition(parts...)
dictionary(keys, parts) = Keyed(collect(Any, keys), Dict{Any, Any}(zip(keys, parts)))
record(names, parts) = NamedTuple{map(Symbol, names)}(parts)
list(parts) = Any[parts...]
narrowed(parts) = isempty(parts) ? Float64[] : map(identity, list(parts))
