# Running a job on Julia's threads, in the background, so that Python's thread can notice Ctrl-C.

"Call `work(k)` for each `k` in `1:count`, on at most `threads` threads, until the job is cancelled."
function share_out(@nospecialize(work), job::Job, count::Int, threads::Int)
    next = Threads.Atomic{Int}(1)
    @sync for _ in 1:min(threads, Threads.nthreads(:default), count)
        Threads.@spawn :default try
            while !job.cancel[] && (k = Threads.atomic_add!(next, 1)) <= count
                work(k)
            end
        catch
            job.cancel[] = true
            rethrow()
        end
    end
end

"The members in which one of these components has ended well below 0, from a start that was not."
drained(job::Job, positive) = filter(axes(job.final, 2)) do i
    any(k -> column(job.u0, i)[k] >= 0 > job.final[k, i] + 8 * column(job.abstol, i)[k], positive)
end

"""
Solve a job with `alg`, member by member. If `together` is `(Kernel or Stacked, method, back end)`,
DiffEqGPU gets them first.
"""
function run!(job::Job, outputs, alg, noise::String, processes::Int, together, threads::Int)
    @nospecialize alg together
    left = collect(axes(job.final, 2))
    if together !== nothing
        way = together[1](job, outputs, together[2], together[3])
        parts = collect(Iterators.partition(axes(job.final, 2), part_size(job, way)::Int))
        found = fill(Int[], length(parts))
        share_out(k -> found[k] = solve_part!(job, way, parts[k]), job, length(parts), way.backend isa CPU ? threads : 1)
        left = union(reduce(vcat, found), drained(job, kept_positive(job, outputs)))
        job.set_aside[] = length(left)
    end
    members, method = left, Ref{Any}(alg)
    return share_out(k -> solve_member!(job, members[k], outputs, method[], noise, processes), job, length(members), threads)
end

struct Running
    task::Task
    wake::Base.Event
    done::Threads.Atomic{Bool}
end

"Nothing runs until `launch`, so that an interrupt never finds Python without the means to cancel."
function prepare(arguments...)
    @nospecialize
    wake, done, listed = Base.Event(true), Threads.Atomic{Bool}(false), Any[arguments...]
    task = @task try
        wait(Threads.@spawn :default Base.invokelatest(run!, listed...))
    finally
        done[] = true
        notify(wake)
    end
    task.sticky = false
    return Running(task, wake, done)
end

launch(running::Running) = (schedule(running.task); nothing)

"Wait up to `seconds`. Whether the job is over; its error is thrown here."
function poll(running::Running, seconds)
    if !running.done[]
        timer = Timer(_ -> notify(running.wake), seconds)
        wait(running.wake)
        close(timer)
    end
    running.done[] && wait(running.task)
    return running.done[]
end

cancel(job::Job) = (job.cancel[] = true; nothing)
is_over(running::Running) = running.done[]
is_full(job::Job) = job.room[] < 0
set_aside(job::Job) = job.set_aside[]

"The error itself, from inside the tasks that passed it on."
cause(error) = error
cause(error::TaskFailedException) = cause(error.task.result)
cause(error::CompositeException) = cause(first(error))
cause(error::LoadError) = cause(error.error)

summary_of(error) = sprint(showerror, cause(error); context = :limit => true)
