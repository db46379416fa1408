# Compiled with the package. The in-place solvers serve every model, so these stay compiled; a
# kernel is compiled for its own model, and only the code around it is kept.

"Exponential decay from 1 over (0, 1), at each of `rates`, saved at `times`."
function example_job(::Type{T}, rates, times) where {T}
    count, saves = length(rates), length(times)
    one_column(values...) = reshape(T[values...], :, 1)
    return (
        u0 = one_column(1), p = reshape(T.(rates), 1, :), tspan = one_column(0, 1),
        abstol = one_column(1e-6), numbers = zeros(Int64, 1, 1), data = one_column(),
        reltol = one_column(1e-3), grid = one_column(times...), stops = one_column(),
        labels = zeros(Int32, 0, 1), events = zeros(Int32, 5, 0), columns = zeros(Int32, 0, 1),
        starts = zeros(Int64, 1, 1), final = zeros(T, 1, count), t_final = zeros(T, 1, count),
        counts = zeros(Int32, 5, count), rows = zeros(T, 1, saves * count), times = zeros(T, 1, 0),
        options = Options{T}(true, false, false, false, 1000, saves, 0, 0, floatmin(T), Inf),
        cancel = Threads.Atomic{Bool}(false),
    )
end

@inline decay(out, u, x) = (out[1] = -x.p[1] * u[1]; nothing)
@inline decay_jacobian(out, u, x) = (out[1] = -x.p[1]; nothing)
@inline nought(out, u, x) = (out[1] = 0; nothing)

function rehearse(T, static, method; outputs...)
    job = example_job(T, [1.0], [0.0, 0.5])
    functions = (; rhs = (decay, 1), outputs...)
    model = system(functions, static)
    work!(job, model, method, Threads.Atomic{Int}(0), 1, sizes(job, model)...)
    places = [x for a in values(job)[1:(end - 2)] for x in (Int(pointer(a)), size(a)...)]
    GC.@preserve job make_job(T, places, zeros(Int, 7), zeros(3))
    precompile(run!, (typeof(job), Any, Any, Int))
    return nothing
end

@compile_workload begin
    stiff = (jacobian = (decay_jacobian, 1), rate = (nought, 1))
    for T in (Float32, Float64)
        rehearse(T, true, named("GPUTsit5"))
        rehearse(T, false, sciml_method(named("Tsit5"), "none", 0))
        rehearse(T, false, sciml_method(default_algorithm("none", false), "none", 0); stiff...)
    end
    rehearse(Float64, true, named("GPURodas5P"); stiff...)
    rehearse(Float64, false, sciml_method(named("Rodas5P"), "none", 0); stiff...)
    rehearse(Float64, false, sciml_method(default_algorithm("diagonal", false), "diagonal", 1); noise = (nought, 1))
end

# Loading SciML invalidates these, and every first solve from Python needs them.
precompile(PythonCall.JlWrap.pyjlany_getattr, (Module, PythonCall.Py))
precompile(PythonCall.Wrap.pyconvert_rule_array_nocopy, (Type{PythonCall.PyArray}, PythonCall.Py))
