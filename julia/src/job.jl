# What Python hands over for one chunk. Arrays have a column per trajectory, or one for all.

# The numbers of `bridge.codes.ReturnCode`.
const RUNNING, SUCCESS, TERMINATED, MAX_ITERS, DT_LESS_THAN_MIN = Int32.(0:4)
const UNSTABLE, INITIAL_FAILURE, CONVERGENCE_FAILURE, FAILURE = Int32.(5:8)

function code_of(retcode::ReturnCode.T)
    retcode == ReturnCode.Terminated && return TERMINATED
    SciMLBase.successful_retcode(retcode) && return SUCCESS
    retcode == ReturnCode.MaxIters && return MAX_ITERS
    retcode == ReturnCode.DtLessThanMin && return DT_LESS_THAN_MIN
    retcode in (ReturnCode.Unstable, ReturnCode.DtNaN) && return UNSTABLE
    retcode == ReturnCode.InitialFailure && return INITIAL_FAILURE
    return retcode == ReturnCode.ConvergenceFailure ? CONVERGENCE_FAILURE : FAILURE
end

const PLAIN_ABSTOL = 1e-6

"One trajectory. With `SVector`s it is isbits, whatever Python objects it came from."
struct Problem{U, P, T}
    u0::U
    p::P
    tspan::Tuple{T, T}
    abstol::U
    number::Int64   # which random numbers it draws
end

struct Options{T}
    adaptive::Bool
    save_start::Bool
    save_end::Bool
    save_steps::Bool
    maxiters::Int
    capacity::Int   # rows for each trajectory, or -1 where `starts` says
    seed::Int
    dt::T
    dtmin::T
    dtmax::T
end

"The arrays of a job, in the order in which Python lists them, with their element types."
array_types(T) = (
    u0 = T, p = T, tspan = T, abstol = T, numbers = Int64,
    data = T, reltol = T, grid = T, stops = T, labels = Int32, events = Int32, columns = Int32,
    starts = Int64, final = T, t_final = T, counts = Int32, rows = T, times = T,
)

const WRITTEN = (:final, :t_final, :counts, :rows, :times)

"""
    make_job(T, places, integers, reals)

A job over memory that the caller keeps alive. `places` has the address, the number of rows and
the number of columns of each array; the other two are the fields of `Options`.
"""
function make_job(::Type{T}, places::Vector{Int}, integers::Vector{Int}, reals::Vector{Float64}) where {T}
    types = array_types(T)
    arrays = map(values(types), ntuple(identity, length(types))) do element, k
        unsafe_wrap(Array, Ptr{element}(places[3k - 2]), (places[3k - 1], places[3k]))
    end
    options = Options{T}(integers..., reals...)
    return (; NamedTuple{keys(types)}(arrays)..., options, cancel = Threads.Atomic{Bool}(false))
end

@inline entry(array, k, i) = @inbounds array[k, min(i, size(array, 2))]

"Entry `k` of trajectory `i`'s list of times, or NaN past its end."
@inline listed(times, k, i) = k <= size(times, 1) ? entry(times, k, i) : eltype(times)(NaN)

column(array, i, ::Val{N}) where {N} = SVector{N, eltype(array)}(ntuple(k -> entry(array, k, i), Val(N)))
column(array, i, ::Nothing) = array[:, min(i, end)]

"Trajectory `i`. The sizes are `Val`s for `SVector`s, or `nothing`."
function problem(job, i, states, parameters)
    tspan = (entry(job.tspan, 1, i), entry(job.tspan, 2, i))
    u0, abstol = column(job.u0, i, states), column(job.abstol, i, states)
    return Problem(u0, column(job.p, i, parameters), tspan, abstol, entry(job.numbers, 1, i))
end

# Without the safepoint, a loop that never allocates would hold up every other thread's collector.
@inline cancelled(flag::Threads.Atomic{Bool}) = (GC.safepoint(); flag[])
@inline cancelled(::Nothing) = false
