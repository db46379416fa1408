"""
The Julia side of the Python package `bridge`.

Python sends a model as generated source and a batch as plain arrays. They become typed SciML
problems, which DiffEqGPU solves together (`kernel.jl`, `array.jl`) or OrdinaryDiffEq and its kin
solve one by one (`member.jl`). `native.jl` makes problems of functions that were not traced.
"""
module BridgeEngine

using KernelAbstractions: KernelAbstractions, CPU
using LinearAlgebra: I, LU, NoPivot, eigvals, issuccess, lu, lu!, pinv
using PrecompileTools: @compile_workload
using SciMLBase: ReturnCode
using StaticArrays: MVector, SMatrix, SVector

import ADTypes, DelayDiffEq, DiffEqBase, DiffEqCallbacks, DiffEqGPU, DiffEqNoiseProcess, ForwardDiff
import LinearSolve, OrdinaryDiffEq, OrdinaryDiffEqBDF, OrdinaryDiffEqCore
import OrdinaryDiffEqDefault, OrdinaryDiffEqLowOrderRK, OrdinaryDiffEqNonlinearSolve
import OrdinaryDiffEqRosenbrock, OrdinaryDiffEqSDIRK, OrdinaryDiffEqTsit5, OrdinaryDiffEqVerner
import RecursiveArrayTools, SciMLBase, SpecialFunctions, StochasticDiffEq

# Python loads this first. Code that was compiled without its methods would be compiled again.
import PythonCall

include("operations.jl")
include("model.jl")
include("job.jl")
include("integrate.jl")
include("member.jl")
include("events.jl")
include("kernel.jl")
include("array.jl")
include("launch.jl")
include("names.jl")
include("values.jl")
include("sizes.jl")
include("native.jl")
include("workload.jl")

end
