# One chunk, in NumPy's own memory. Arrays have a column for each trajectory, or one for all.

# In the order of `bridge.codes.ReturnCode`, which counts from 0.
const CODES = (:Default, :Success, :Terminated, :MaxIters, :DtLessThanMin, :Unstable, :InitialFailure, :ConvergenceFailure, :Failure)

function number_of(code::ReturnCode.T)
    other = SciMLBase.successful_retcode(code) ? :Success : code == ReturnCode.DtNaN ? :Unstable : :Failure
    return something(findfirst(==(Symbol(code)), CODES), findfirst(==(other), CODES)) - 1
end

Base.@kwdef struct Options
    adaptive::Bool = true
    save_start::Bool = false
    save_end::Bool = false
    save_grid::Bool = true
    save_steps::Bool = false
    ragged::Bool = false
    maxiters::Int = 1000
    seed::Int = 0
    room::Int = 0   # for ragged rows
    dt::Float64 = 0
    dtmin::Float64 = 0
    dtmax::Float64 = Inf
end

"`bridge.engines.interface` describes the arrays. `pieces` gets the times and rows of ragged saving."
struct Job{T}
    u0::Matrix{T}
    p::Matrix{T}
    tspan::Matrix{T}
    abstol::Matrix{T}
    numbers::Matrix{Int64}
    data::Matrix{T}
    reltol::Matrix{T}
    grid::Matrix{T}
    stops::Matrix{T}
    labels::Matrix{Int32}
    events::Matrix{Int32}
    columns::Matrix{Int32}
    final::Matrix{T}
    t_final::Matrix{T}
    counts::Matrix{Int32}
    saved::Matrix{T}
    options::Options
    pieces::Vector{NTuple{2, Vector{T}}}
    room::Threads.Atomic{Int}
    set_aside::Threads.Atomic{Int}   # how many members DiffEqGPU could not be trusted with
    cancel::Threads.Atomic{Bool}
end

function Job(arrays::Vector, options::Options)
    T = eltype(first(arrays))
    pieces = fill((T[], T[]), options.ragged ? size(last(arrays), 2) : 0)
    return Job{T}(arrays..., options, pieces, Threads.Atomic{Int}.((options.room, 0))..., Threads.Atomic{Bool}(false))
end

"Over memory that the caller keeps alive. `places` has each array's address, rows and columns."
function wrap(single::Bool, places, integers, reals)
    types = fieldtypes(Job{single ? Float32 : Float64})
    arrays = Any[
        unsafe_wrap(Array, Ptr{eltype(type)}(address), (rows, columns))
            for (type, (address, rows, columns)) in zip(types, Iterators.partition(collect(Int, places), 3))
    ]
    return Job(arrays, Options(collect(Int, integers)..., collect(Float64, reals)...))
end

column(array, i) = view(array, :, min(i, size(array, 2)))
listed(times, i) = filter(!isnan, column(times, i))
span_of(job, i) = (column(job.tspan, i)[1], column(job.tspan, i)[2])
direction_of(tspan) = tspan[2] < tspan[1] ? -1 : 1

"Trajectory `i`'s save times. One that only rounding puts after a stop is saved there, before its effect."
function save_times(job::Job{T}, i) where {T}
    stops, tspan = listed(job.stops, i), span_of(job, i)
    return map(listed(job.grid, i)) do t
        k = searchsortedlast(stops, t; rev = direction_of(tspan) < 0)
        k > 0 && abs(t - stops[k]) <= 4 * eps(T) * max(abs(t), abs(tspan[1])) ? stops[k] : t
    end
end

"Which of the rows at `times`, of which the first is the start and the last the end, are saved."
function places(job, i, times, success::Bool)
    options, grid, rev = job.options, save_times(job, i), direction_of(span_of(job, i)) < 0
    first_at(t) = searchsortedfirst(times, t; rev)
    if options.ragged
        asked(k) = times[k] in grid || length(searchsorted(times, times[k]; rev)) > 1
        from = options.save_start || asked(1) ? 1 : 2
        whole = (success ? options.save_end : options.save_steps) || asked(length(times))
        return collect(from:(whole || length(times) == 1 ? length(times) : length(times) - 1))
    end
    options.save_grid && return filter!(<=(length(times)), map(first_at, grid))
    return unique!([fill(1, options.save_start); fill(first_at(last(times)), options.save_end && success)])
end

"Write trajectory `i`'s outcome. `state(k)` is its flat state at `times[k]`."
@inline function store!(job::Job{T}, i, times, state::F, kept, t, u, counts) where {T, F}
    columns, width = job.columns, isempty(job.columns) ? length(u) : length(job.columns)
    rows = column(job.saved, i)
    if job.options.ragged
        job.pieces[i] = (times[kept], Vector{T}(undef, width * length(kept)))
        rows = column(reshape(job.pieces[i][2], :, 1), 1)
        Threads.atomic_sub!(job.room, length(kept)) < length(kept) && (job.cancel[] = true)
    end
    checkbounds(rows, 1:(width * length(kept)))
    for (row, k) in enumerate(kept)
        x, offset = state(k), (row - 1) * width
        @inbounds for slot in 1:width
            rows[offset + slot] = x[isempty(columns) ? slot : columns[slot] + 1]
        end
    end
    rows[(width * length(kept) + 1):end] .= NaN
    column(job.final, i) .= u
    job.t_final[i] = t
    column(job.counts, i) .= min.((counts..., length(kept)), typemax(Int32))
    return nothing
end

"The times and the rows of ragged saving, trajectory after trajectory."
gathered(job::Job) = reduce(vcat, map(first, job.pieces)), reduce(vcat, map(last, job.pieces))
