# Compiling DiffEqGPU's kernels as CUDA.jl would for a GPU, with none. It needs `install --cuda`.

module PTX

using BridgeEngine, CUDA
using BridgeEngine: DiffEqGPU, KernelAbstractions
using CUDA: GPUCompiler

on_device(x::Array{T, N}) where {T, N} = CuDeviceArray{T, N, CUDA.AS.Global}
on_device(x) = typeof(x)

function compile(kernel, arguments...)
    ndrange, _, space, _ = KernelAbstractions.launch_config(kernel, 64, 64)
    types = Tuple{typeof(KernelAbstractions.mkcontext(kernel, ndrange, space)), map(on_device, arguments)...}
    versions = (cap = v"8.0", ptx = v"7.0")
    config = GPUCompiler.CompilerConfig(GPUCompiler.PTXCompilerTarget(; versions...), CUDA.CUDACompilerParams(; versions...))
    job = GPUCompiler.CompilerJob(GPUCompiler.methodinstance(typeof(kernel.f), types), config)
    return GPUCompiler.JuliaContext(_ -> first(GPUCompiler.compile(:asm, job)))
end

"`EnsembleGPUKernel`'s kernel for a job. `change` may replace each problem."
function of_kernel(job, outputs, alg, change = identity)
    way = BridgeEngine.Kernel(job, outputs, alg, CUDABackend())
    probs, x = BridgeEngine.arguments(job, way, axes(job.final, 2))
    us, ts = fill(way.base.u0, 1, 1), fill(x.dt, 1, 1)
    kernel = DiffEqGPU.ode_asolve_kernel(CUDABackend())
    return compile(kernel, map(change, probs), alg, us, ts, x.dt, x.callback, nothing, x.abstol, x.reltol, x.saveat, Val(false))
end

"`EnsembleGPUArray`'s kernel for the right-hand side."
function of_array(job, outputs, alg)
    way = BridgeEngine.Stacked(job, outputs, alg, CUDABackend())
    return compile(DiffEqGPU.gpu_kernel_oop(CUDABackend()), way.rhs, job.u0, job.u0, job.p, job.tspan[1])
end

end
