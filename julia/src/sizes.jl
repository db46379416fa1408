# Whether abstol was too large for a problem that the built-in engine could not guide.

const SUNK = 100   # abstols, below which a component has fewer than two digits
const MOST_SUNK = 64   # components whose eigenvalues are worth their cost

"A callback's condition, which never holds. It notes each slot's peak, and those that grow from too few digits."
Base.@kwdef mutable struct Sizes
    const abstol::Vector{Float64}
    const peak::Vector{Float64}
    const lost::Vector{Float64}   # 1 or 0
    const fallen::Vector{Bool} = falses(length(abstol))
    folds::Float64 = 0   # of growth, among those that are sunk
    time::Float64 = 0    # since the last look at them
    steps::Int = 0
end

"Over the three rows of an array that Python keeps alive."
function Sizes(address::Int, slots::Int)
    row(k) = unsafe_wrap(Array, Ptr{Float64}(address) + k * slots * sizeof(Float64), slots)
    return Sizes(; abstol = row(0), peak = row(1), lost = row(2))
end

function (seen::Sizes)(u, t, integrator)
    prob, before, after = integrator.sol.prob, flat(integrator.uprev), flat(u)
    seen.peak .= max.(seen.peak, abs.(before), abs.(after))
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
    rates(row) = flat(slope(integrator.sol.prob, shaped(integrator.u, row), integrator.p, integrator.t))[slots]
    here = rates(copy(u))
    J = stack(slots) do k
        moved = copy(u)
        moved[k] += copysign(max(abs(u[k]), abstol[k]) / 1000, u[k])
        return Float64.(rates(moved) - here) * integrator.tdir / (moved[k] - u[k])
    end
    return all(isfinite, J) ? maximum(real, length(J) == 1 ? J : eigvals(J)) : 0.0
end
