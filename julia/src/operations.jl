"""
What generated functions call. Each operation means what its NumPy function means, so a domain
error gives NaN. A name that is not defined here is Base's. This file needs no package.
"""
module Op

"A number without its derivatives."
plain(x) = x

"Room for `N` numbers, of the same kind as `out`."
@inline scratch(out, ::Val{N}) where {N} = Vector{eltype(out)}(undef, N)

nan(x) = oftype(x, NaN)

lt(a, b) = plain(a) < plain(b)
le(a, b) = plain(a) <= plain(b)
eq(a, b) = plain(a) == plain(b)
ne(a, b) = plain(a) != plain(b)
select(condition, a, b) = ifelse(condition, promote(a, b)...)

for (name, outside) in (
    :sqrt => :(v < 0), :log => :(v < 0), :log2 => :(v < 0), :log10 => :(v < 0),
    :log1p => :(v < -1), :acosh => :(v < 1),
    :sin => :(isinf(v)), :cos => :(isinf(v)), :tan => :(isinf(v)),
    :asin => :(abs(v) > 1), :acos => :(abs(v) > 1), :atanh => :(abs(v) > 1),
)
    @eval @inline function $name(x)
        v = plain(x)
        return $outside ? nan(x) : Base.$name(x)
    end
end

for name in (:floor, :ceil, :trunc, :round)
    @eval $name(x) = Base.$name(plain(x))
end

# SpecialFunctions gives these their methods.
function erf end
function erfc end
function gamma end
function lgamma end

function pow(a, b)
    base, exponent = plain(a), plain(b)
    size = flipsign(a, base)^b
    signbit(base) || return size
    isinteger(exponent) && return isinteger(exponent / 2) ? size : -size
    return base == 0 || isinf(base) || isinf(exponent) ? size : nan(size)
end

function mod(a, b)
    r = rem(a, b)
    eq(r, 0) && return flipsign(abs(r), plain(b))
    return lt(r, 0) != lt(b, 0) ? r + b : r
end

function floordiv(x, y)
    a, b = plain(x), plain(y)
    b == 0 && return a / b
    r = rem(a, b)
    # This is a whole number but for rounding, which a / b need not be near.
    quotient = (a - r) / b - (r != 0 && (r < 0) != (b < 0))
    return quotient == 0 ? copysign(quotient, a / b) : round(quotient)
end

"`length` entries of `parent`, after the first `offset`."
struct Span{A}
    parent::A
    offset::Int
    length::Int
end

Base.length(span::Span) = span.length
Base.eltype(span::Span) = eltype(span.parent)
@inline Base.getindex(span::Span, k::Int) = @inbounds span.parent[span.offset + k]

"The entry at an index that counts from 0, and is truncated and clamped."
@inline function load(array, index)
    at, last = plain(index), length(array) - 1
    return @inbounds array[(at >= last ? last : at > 0 ? unsafe_trunc(Int, at) : 0) + 1]
end

"How many entries of a sorted array come `before` x."
@inline function search(array, x, before)
    low, high = 0, length(array)
    while low < high
        middle = (low + high) >> 1
        low, high = before(@inbounds(array[middle + 1]), x) ? (middle + 1, high) : (low, middle)
    end
    return oftype(plain(x), low)
end

"All three matrices are row-major."
@inline function matmul!(c, a, b, m, k, n)
    @inbounds for i in 0:(m - 1), j in 1:n
        total = zero(eltype(c))
        for l in 0:(k - 1)
            total += a[i * k + l + 1] * b[l * n + j]
        end
        c[i * n + j] = total
    end
    return c
end

"The transform along the middle axis of m by n by k pairs of reals, by its definition."
@inline function fft!(y, x, roots, m, n, k, sign)
    @inbounds for batch in 0:(m - 1), j in 0:(n - 1), column in 0:(k - 1)
        re = im = zero(eltype(y))
        for l in 0:(n - 1)
            at, turn = 2 * ((batch * n + l) * k + column), 2 * (j * l % n)
            c, s = roots[turn + 1], sign * roots[turn + 2]
            re += x[at + 1] * c - x[at + 2] * s
            im += x[at + 1] * s + x[at + 2] * c
        end
        at = 2 * ((batch * n + j) * k + column)
        y[at + 1], y[at + 2] = re, im
    end
    return y
end

"x in a x = b, row-major, by elimination with partial pivoting in `w`. NaN if `a` is singular."
@inline function solve!(x, w, a, b, n, columns)
    @inbounds begin
        for k in 1:(n * n)
            w[k] = a[k]
        end
        for k in 1:(n * columns)
            x[k] = b[k]
        end
        for k in 0:(n - 1)
            best = k
            for i in (k + 1):(n - 1)
                best = lt(abs(w[best * n + k + 1]), abs(w[i * n + k + 1])) ? i : best
            end
            swap_rows!(w, k, best, n)
            swap_rows!(x, k, best, columns)
            eq(w[k * n + k + 1], 0) && (w[k * n + k + 1] = nan(w[1]))
            for i in (k + 1):(n - 1)
                factor = w[i * n + k + 1] / w[k * n + k + 1]
                subtract_row!(w, i, k, factor, n)
                subtract_row!(x, i, k, factor, columns)
            end
        end
        for k in (n - 1):-1:0
            for i in (k + 1):(n - 1)
                subtract_row!(x, k, i, w[k * n + i + 1], columns)
            end
            for j in 1:columns
                x[k * columns + j] /= w[k * n + k + 1]
            end
        end
    end
    return x
end

@inline function swap_rows!(a, i, k, width)
    @inbounds for j in 1:width
        a[i * width + j], a[k * width + j] = a[k * width + j], a[i * width + j]
    end
end

@inline function subtract_row!(a, i, k, factor, width)
    @inbounds for j in 1:width
        a[i * width + j] -= factor * a[k * width + j]
    end
end

@inline function clear!(out)
    @inbounds for k in 1:length(out)
        out[k] = zero(eltype(out))
    end
end

end
