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

"Evaluate generated source, which ends in a named tuple of `(function, length)`."
function define(source::String)
    home = Module(:Model)
    Core.eval(home, :(const Op = $Op))
    return include_string(home, source, "traced model")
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

"A generated function that returns an `SVector{N}`. Its callers are compiled for it alone."
struct Static{N, F}
    f::F
end

Static(f, length::Int) = Static{length, typeof(f)}(f)

@inline function (output::Static{N})(u, x::Inputs) where {N}
    out = MVector{N, eltype(u)}(undef)
    output.f(out, u, x)
    return SVector(out)
end

"A generated function behind one dynamic call, so that all models share a compiled solver."
struct Dynamic
    f::Any
    length::Int
end

function (output::Dynamic)(u, x::Inputs)
    out = similar(u, output.length)
    output.f(out, u, x)
    return out
end

"Each output is `nothing` where the model lacks it. Matrices are column-major."
struct System{F, J, R, M, G, S, C, W, E}
    rhs::F
    jacobian::J
    rate::R         # of rhs, with time
    mass::M
    noise::G
    next_stop::S
    constraint_step::C
    conditions::W   # the value of each callback's condition, then its rate along `extra`
    effect::E       # u, p and whether to terminate, for `extra` = (which effect, event index)
end

const Optional = Union{Nothing, Dynamic}
const DynamicSystem = System{Dynamic, ntuple(_ -> Optional, 8)...}

function system(functions, static::Bool)
    wrap = static ? Static : Dynamic
    outputs = map(name -> haskey(functions, name) ? wrap(functions[name]...) : nothing, fieldnames(System))
    return static ? System(outputs...) : DynamicSystem(outputs...)
end

"The model as one trajectory sees it between two stops."
struct Field{S, P, D, T}
    system::S
    p::P
    data::D
    hold::T
    direction::T
end

@inline inputs(f::Field, t, extra = nothing) = Inputs(f.p, f.data, t, f.hold, f.direction, extra)
@inline (f::Field)(u, t) = f.system.rhs(u, inputs(f, t))
@inline holding(f::Field, hold) = Field(f.system, f.p, f.data, hold, f.direction)
@inline with_parameters(f::Field, p) = Field(f.system, p, f.data, f.hold, f.direction)

"Whether `a` comes strictly before `b` as time runs. It is false for NaN."
@inline before(f::Field, a, b) = f.direction * a < f.direction * b

@inline finite(u) = iszero(sum(x -> 0 * x, u))

"An infinite slope, as of sqrt at 0, only costs an implicit method some accuracy if it is left out."
@inline finite_or_zero(x) = ifelse(isfinite(x), x, zero(x))

"As many entries of `values` as `like` has, after the first `offset`."
@inline part(values, offset, ::SVector{N, T}) where {N, T} =
    SVector{N, T}(ntuple(k -> @inbounds(values[offset + k]), Val(N)))
part(values, offset, like::Vector) = values[(offset + 1):(offset + length(like))]

@inline replaced(values::SVector, x, k) = @inbounds Base.setindex(values, x, k)
replaced(values::Vector, x, k) = setindex!(values, x, k)
