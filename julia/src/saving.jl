# Writing one trajectory's rows. Rows beyond its room are only counted, so Python can try again.

struct Saver{T}
    index::Int
    count::Int
    cursor::Int   # in the grid
    next::T       # the time there, or NaN
    last::T       # the time of the last row
end

@inline ragged(job) = job.options.capacity < 0

"The rows that belong to trajectory `i`."
@inline function room(job, i)
    ragged(job) && return @inbounds (job.starts[i] + 1):job.starts[i + 1]
    return ((i - 1) * job.options.capacity + 1):(i * job.options.capacity)
end

@inline function put(job, s::Saver, t, u)
    rows = room(job, s.index)
    at = first(rows) + s.count
    @inbounds if at <= last(rows)
        ragged(job) && (job.times[at] = t)
        if isempty(job.columns)
            for k in 1:length(u)
                job.rows[k, at] = u[k]
            end
        else
            for k in 1:length(job.columns)
                job.rows[k, at] = u[job.columns[k] + 1]
            end
        end
    end
    return Saver(s.index, s.count + 1, s.cursor, s.next, t)
end

@inline put_once(job, s::Saver, t, u) = ragged(job) && s.last == t ? s : put(job, s, t, u)

@inline function put_next(job, s::Saver, u)
    s = put(job, s, s.next, u)
    return Saver(s.index, s.count, s.cursor + 1, listed(job.grid, s.cursor + 1, s.index), s.last)
end

@inline function save_start(job, i, t, u)
    s = Saver(i, 0, 1, listed(job.grid, 1, i), oftype(t, NaN))
    while s.next == t
        s = put_next(job, s, u)
    end
    return job.options.save_start ? put_once(job, s, t, u) : s
end

"After a step along `curve` that has reached `u` at `t`."
@inline function save_step(job, s::Saver, f, curve, t, u, t_end)
    while f.direction * s.next <= f.direction * t
        s = put_next(job, s, s.next == t ? u : curve(s.next))
    end
    return job.options.save_steps && t != t_end ? put_once(job, s, t, u) : s
end

@inline function save_end(job, s::Saver{T}, code, t, u) where {T}
    if job.options.save_end && code <= TERMINATED
        s = put_once(job, s, t, u)
    end
    if !ragged(job)
        rows = room(job, s.index)
        for at in (first(rows) + s.count):last(rows), k in 1:size(job.rows, 1)
            @inbounds job.rows[k, at] = T(NaN)
        end
    end
    return s
end
