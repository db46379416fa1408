# Whether a problem that is solved whole had too large an abstol, or was stepped past a 0 that it cannot pass.

const SUNK = 100   # abstols, below which a component has fewer than two digits
const MOST_SUNK = 64   # components whose eigenvalues are worth their cost

"A callback's condition, which never holds. It notes each slot's peak, and those that grow from too few digits."
Base.@kwdef mutable struct Sizes
    const abstol::Vector{Float64}
    const peak::Vector{Float64}
    const lost::Vector{Float64}   # 1 or 0
    const drained::Vector{Float64}   # likewise
    const adaptive::Bool
    const least::Vector{Float64} = fill(Inf, length(abstol))
    const fallen::Vector{Bool} = falses(length(abstol))
    folds::Float64 = 0   # of growth, among those that are sunk
    time::Float64 = 0    # since the last look at them
    steps::Int = 0
end

"Over the four rows of an array that Python keeps alive."
function Sizes(address::Int, slots::Int, adaptive::Bool)
    row(k) = unsafe_wrap(Array, Ptr{Float64}(address) + k * slots * sizeof(Float64), slots)
    return Sizes(; abstol = row(0), peak = row(1), lost = row(2), drained = row(3), adaptive)
end

function (seen::Sizes)(u, t, integrator)
    prob, before, after = integrator.sol.prob, flat(integrator.uprev), flat(u)
    seen.peak .= max.(seen.peak, abs.(before), abs.(after))
    if seen.adaptive && !(prob isa SciMLBase.SDEProblem)
        for k in eachindex(after)
            seen.least[k] = min(seen.least[k], before[k])
            after[k] < -SUNK * seen.abstol[k] <= seen.least[k] && is_drained(integrator, k) && (seen.drained[k] = 1)
        end
    end
    if prob isa SciMLBase.ODEProblem && prob.f.mass_matrix === I
        watch_growth!(seen, integrator, after)
    elseif prob isa Union{SciMLBase.ODEProblem, SciMLBase.DAEProblem}
        # Constraints hide the rate of growth, so any return counts.
        size, level = max.(abs.(before), abs.(after)), SUNK * seen.abstol
        @. seen.fallen |= (0 < size < level / 10) & (seen.peak > 10 * level)
        @. seen.lost = max(seen.lost, seen.fallen & (size > 10 * level))
    end
    return false
end

"""
Whether slot `k` falls on below 0, though at both ends of the step its equation would stop it there.
A rate like u / (K + u) looks smooth to a step that passes over both 0 and its pole.
"""
function is_drained(integrator, k)
    (; u, uprev, t, tprev) = integrator
    with(x, value) = shaped(u, setindex!(copy(flat(x)), value, k))
    prob, chord = integrator.sol.prob, (u - uprev) / (t - tprev)
    # Just below 0, since f may divide by the slot, and growth from a negative seed is no fault.
    held = -sqrt(floatmin(eltype(flat(u))))
    function rates(x, t)   # of the slot, by each equation that tells it
        prob isa SciMLBase.DAEProblem || return [flat(slope(integrator, x, t))[k] * prob.f.mass_matrix[k, k]]
        still, moving = (flat(slope(integrator, x, t, du)) for du in (with(chord, 0), chord))
        return flat(chord)[k] * @. ifelse(still == moving, NaN, still / (still - moving))
    end
    stops(x, t) = integrator.tdir * rates(with(x, held), t) .>= 0
    return any(stops(u, t) .& stops(uprev, tprev) .& (integrator.tdir * rates(u, t) .< 0))
end

"A look costs a call of f for each sunk component, so there is one in twice that many steps, or after a long one."
function watch_growth!(seen::Sizes, integrator, u)
    is_sunk(k) = 0 < abs(u[k]) < SUNK * seen.abstol[k]
    number, (start, stop) = count(is_sunk, eachindex(u)), integrator.sol.prob.tspan
    seen.time += abs(integrator.t - integrator.tprev)
    if 0 < number <= MOST_SUNK
        (seen.steps += 1) > 2 * number || 32 * seen.time > abs(stop - start) || return
        sunk = filter(is_sunk, eachindex(u))
        seen.folds = max(0, seen.folds + growth_rate(integrator, u, sunk, seen.abstol) * seen.time)
        seen.folds > 1 && (seen.lost[sunk] .= 1)
    end
    seen.time = seen.steps = 0
    return nothing
end

"The largest real part among the eigenvalues of these components' Jacobian, by differences."
function growth_rate(integrator, u, slots, abstol)
    rates(row) = flat(slope(integrator, shaped(integrator.u, row), integrator.t))[slots]
    here = rates(copy(u))
    J = stack(slots) do k
        moved = copy(u)
        moved[k] += copysign(max(abs(u[k]), abstol[k]) / 1000, u[k])
        return Float64.(rates(moved) - here) * integrator.tdir / (moved[k] - u[k])
    end
    return all(isfinite, J) ? maximum(real, length(J) == 1 ? J : eigvals(J)) : 0.0
end
