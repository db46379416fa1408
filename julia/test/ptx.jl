# Compiling the driver for an NVIDIA GPU, which needs no GPU. It needs GPUCompiler and
# NVPTX_LLVM_Backend_jll in the project.

module PTX

using BridgeEngine, GPUCompiler, NVPTX_LLVM_Backend_jll

const B = BridgeEngine

"What a vendor's package would supply."
module Runtime
signal_exception() = nothing
malloc(size) = C_NULL
report_oom(size) = nothing
report_exception(exception) = nothing
report_exception_name(exception) = nothing
report_exception_frame(index, name, file, line) = nothing
end

struct Parameters <: AbstractCompilerParams end
GPUCompiler.runtime_module(::CompilerJob{<:Any, Parameters}) = Runtime

struct DeviceMatrix{T} <: AbstractMatrix{T}
    pointer::Ptr{T}
    size::Tuple{Int, Int}
end

Base.size(a::DeviceMatrix) = a.size
Base.IndexStyle(::Type{<:DeviceMatrix}) = IndexLinear()
Base.getindex(a::DeviceMatrix, k::Int) = unsafe_load(a.pointer, k)
Base.setindex!(a::DeviceMatrix, x, k::Int) = unsafe_store!(a.pointer, x, k)

on_device(a::Matrix{T}) where {T} = DeviceMatrix(Ptr{T}(0), size(a))
on_device(::Threads.Atomic) = nothing
on_device(x) = x

entry(job, system, method, problem, i) = B.solve!(job, system, method, problem, i)

"The PTX of one trajectory's whole solve."
function compile(system, method, problem)
    job = map(on_device, B.example_job(eltype(problem.tspan), [1], [0]))
    types = Tuple{typeof(job), typeof(system), typeof(method), typeof(problem), Int}
    config = CompilerConfig(PTXCompilerTarget(cap = v"8.0", ptx = v"7.8"), Parameters(); kernel = true)
    work = CompilerJob(methodinstance(typeof(entry), types), config)
    return JuliaContext(_ -> first(GPUCompiler.compile(:asm, work)))
end

end
