"""
The Julia side of the Python package `bridge`.

Python sends a model as generated source and a batch as plain arrays. One driver, `solve!`, takes
each trajectory through its stops, saves and events. A stepper takes the steps: DiffEqGPU's
integrators on `SVector`s, in a form that compiles for a GPU, or any method of OrdinaryDiffEq and
StochasticDiffEq on `Vector`s. `native.jl` makes ordinary SciML problems, for everything else.
"""
module BridgeEngine

using Adapt: adapt
using KernelAbstractions: KernelAbstractions, @Const, @index, @kernel
using LinearAlgebra: I
using OrderedCollections: OrderedDict
using PrecompileTools: @compile_workload
using SciMLBase: ReturnCode
using StaticArrays: MVector, SMatrix, SVector

import ADTypes, DelayDiffEq, DiffEqBase, DiffEqCallbacks, DiffEqGPU, DiffEqNoiseProcess, ForwardDiff
import LinearAlgebra, LinearSolve, OrdinaryDiffEq, OrdinaryDiffEqBDF, OrdinaryDiffEqCore
import OrdinaryDiffEqDefault, OrdinaryDiffEqLowOrderRK, OrdinaryDiffEqNonlinearSolve
import OrdinaryDiffEqRosenbrock, OrdinaryDiffEqSDIRK, OrdinaryDiffEqTsit5, OrdinaryDiffEqVerner
import RecursiveArrayTools, SciMLBase, SparseArrays, SpecialFunctions
import SteadyStateDiffEq, StochasticDiffEq

# Python loads this first. Code that was compiled without its methods would be compiled again.
import PythonCall

include("operations.jl")
include("model.jl")
include("job.jl")
include("saving.jl")
include("crossings.jl")
include("events.jl")
include("driver.jl")
include("steppers/attempt.jl")
include("steppers/kernel.jl")
include("steppers/stochastic.jl")
include("steppers/integrator.jl")
include("steppers/foresight.jl")
include("launch.jl")
include("names.jl")
include("values.jl")
include("native.jl")
include("workload.jl")

end
