# Running a job: on Julia's threads, or as a kernel on a KernelAbstractions back end.

"`Val`s of the numbers of states and of parameters, where the system is static."
sizes(job, ::System{<:Static}) = Val(size(job.u0, 1)), Val(size(job.p, 1))
sizes(job, ::System) = nothing, nothing

"The batch as a vector of problems of one concrete type."
problems(job, states, parameters) = [problem(job, i, states, parameters) for i in 1:length(job.t_final)]

function work!(job, system, method, next, share, states, parameters)
    count = length(job.t_final)
    while !cancelled(job.cancel) && (start = Threads.atomic_add!(next, share)) < count
        for i in (start + 1):min(start + share, count)
            solve!(job, system, method, problem(job, i, states, parameters), i)
        end
    end
end

function run!(job, system, method, threads::Int)
    @nospecialize system method
    count = length(job.t_final)
    workers = min(threads, Threads.nthreads(:default), count)
    # Small shares keep every thread busy where trajectories differ in cost.
    next, share = Threads.Atomic{Int}(0), clamp(count ÷ (16 * workers), 1, 256)
    arguments = Any[job, system, method, next, share, sizes(job, system)...]
    @sync for _ in 1:workers
        Threads.@spawn :default try
            work!(arguments...)
        catch
            job.cancel[] = true
            rethrow()
        end
    end
end

@kernel function solve_kernel(job, system, method, @Const(batch), offset)
    i = @index(Global, Linear)
    solve!(job, system, method, @inbounds(batch[offset + i]), offset + i)
end

# A running kernel cannot be cancelled, so a large job is several launches.
const LAUNCH = 2^18

function run!(job, system, method, backend::KernelAbstractions.Backend)
    batch = adapt(backend, problems(job, sizes(job, system)...))
    arrays = Base.structdiff(job, NamedTuple{(:u0, :p, :tspan, :abstol, :numbers, :options, :cancel)})
    there = map(keys(arrays), values(arrays)) do name, array
        name in WRITTEN ? KernelAbstractions.allocate(backend, eltype(array), size(array)) : adapt(backend, array)
    end
    placed = (; NamedTuple{keys(arrays)}(there)..., job.options, cancel = nothing)
    for offset in 0:LAUNCH:(length(batch) - 1)
        cancelled(job.cancel) && return
        ndrange = min(LAUNCH, length(batch) - offset)
        solve_kernel(backend, 64)(placed, system, method, batch, offset; ndrange)
        copyto!(job.t_final, placed.t_final)   # waits for the kernel, on every back end
    end
    foreach(name -> copyto!(job[name], placed[name]), WRITTEN)
end

"A job in the background, so that Python's thread stays free to notice Ctrl-C."
struct Running
    task::Task
    cancel::Threads.Atomic{Bool}
    wake::Base.Event
    done::Threads.Atomic{Bool}
end

"""
`place` is a back end, or a number of threads. Nothing runs until `launch`, so that an interrupt
never finds Python without the means to cancel.
"""
function prepare(system, method, place, single::Bool, places, integers, reals)
    @nospecialize
    job = make_job(single ? Float32 : Float64, collect(Int, places), collect(Int, integers), collect(Float64, reals))
    wake, done, arguments = Base.Event(true), Threads.Atomic{Bool}(false), Any[job, system, method, place]
    task = @task try
        wait(Threads.@spawn :default Base.invokelatest(run!, arguments...))
    finally
        done[] = true
        notify(wake)
    end
    task.sticky = false
    return Running(task, job.cancel, wake, done)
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

cancel(running::Running) = (running.cancel[] = true; nothing)
is_over(running::Running) = running.done[]

"The error itself, from inside the tasks that passed it on."
cause(error) = error
cause(error::TaskFailedException) = cause(error.task.result)
cause(error::CompositeException) = cause(first(error))
cause(error::LoadError) = cause(error.error)

summary_of(error) = sprint(showerror, cause(error); context = :limit => true)
