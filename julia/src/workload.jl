# Compiled with the package. The solvers of members serve every model, so these stay compiled; a
# kernel is compiled for its own model, and only the code around it is kept.

"Exponential decay from 1 over (0, 1), at each of `rates`, saved at `times`."
function example_job(::Type{T}, rates, times) where {T}
    count, one_column = length(rates), (values...) -> reshape(T[values...], :, 1)
    arrays = Any[
        one_column(1), reshape(T.(rates), 1, :), one_column(0, 1), one_column(1e-6), zeros(Int64, 1, 1), one_column(),
        one_column(1e-3), one_column(times...), one_column(), zeros(Int32, 0, 1), zeros(Int32, 5, 0), zeros(Int32, 0, 1),
        zeros(T, 1, count), zeros(T, 1, count), zeros(Int32, 5, count), zeros(T, length(times), count),
    ]
    return Job(arrays, Options())
end

const DECAY = Dict(
    :rhs => Output((out, u, x) -> (out[1] = -x.p[1] * u[1]; nothing), 1),
    :jacobian => Output((out, u, x) -> (out[1] = -x.p[1]; nothing), 1),
    :rate => Output((out, u, x) -> (out[1] = 0; nothing), 1),
    :noise => Output((out, u, x) -> (out[1] = 0; nothing), 1),
)

@compile_workload for T in (Float32, Float64)
    job = example_job(T, [1.0], [0.0, 0.5])
    solve_part!(job, Kernel(job, DECAY, named("GPUTsit5"), CPU()), 1:1)
    foreach(alg -> solve_member!(job, 1, DECAY, alg, "none", 0), Any[nothing, named("Tsit5"), named("Rodas5P")])
    solve_member!(job, 1, DECAY, nothing, "diagonal", 1)
    precompile(run!, (Job{T}, typeof(DECAY), Any, String, Int, Any, Int))
end

# Loading SciML invalidates these, and every first solve from Python needs them.
precompile(PythonCall.JlWrap.pyjlany_getattr, (Module, PythonCall.Py))
precompile(PythonCall.Wrap.pyconvert_rule_array_nocopy, (Type{PythonCall.PyArray}, PythonCall.Py))
