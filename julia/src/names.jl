# The names behind Python's `de`, `ode` and the GPU modules, and the methods that they stand for.

const PACKAGES = (
    SciMLBase, DiffEqBase, OrdinaryDiffEq, OrdinaryDiffEqCore, OrdinaryDiffEqDefault,
    OrdinaryDiffEqTsit5, OrdinaryDiffEqVerner, OrdinaryDiffEqLowOrderRK, OrdinaryDiffEqRosenbrock,
    OrdinaryDiffEqSDIRK, OrdinaryDiffEqBDF, OrdinaryDiffEqNonlinearSolve, StochasticDiffEq,
    DelayDiffEq, DiffEqCallbacks, DiffEqNoiseProcess, DiffEqGPU,
    RecursiveArrayTools, LinearSolve, ADTypes,
)

"Make the names that `package` exports visible in `home`, unless they mean something there already."
function use!(home::Module, package::Module)
    for name in filter(name -> isdefined(package, name) && !isdefined(home, name), names(package))
        Core.eval(home, :(const $name = $(QuoteNode(getfield(package, name)))))
    end
end

"A module that uses all of `PACKAGES`, for `seval` and for looking names up."
function namespace(name::String)
    home = Module(Symbol(name))
    for package in PACKAGES
        Core.eval(home, :(const $(nameof(package)) = $package))
        Core.eval(home, :(using .$(nameof(package))))
    end
    Core.eval(home, :(const successful_retcode = SciMLBase.successful_retcode))
    return home
end

function exported(home::Module, extra...)
    found = [names(home; all = true); (name for package in (PACKAGES..., Base, extra...) for name in names(package))...]
    return unique!([String(name) for name in found if Base.isidentifier(name)])
end

"A package that `python -m bridge install` gave the project."
load(name::String) = Base.require(Main, Symbol(name))

"A method of SciML's, by name."
named(name::String) = getfield(PACKAGES[findfirst(x -> Base.isexported(x, Symbol(name)), PACKAGES)], Symbol(name))()

"What Python needs to know of a method: (name, kind, adaptive, stiff). The kind is empty for other values."
function traits(alg)
    name = String(nameof(typeof(alg)))
    alg isa DiffEqGPU.GPUODEAlgorithm && return name, "kernel", true, alg isa DiffEqGPU.GPUODEImplicitAlgorithm
    alg isa SciMLBase.AbstractDEAlgorithm || return name, "", false, false
    kind = alg isa SciMLBase.AbstractSDEAlgorithm || alg isa SciMLBase.AbstractRODEAlgorithm ? "sde" :
        alg isa OrdinaryDiffEqCore.OrdinaryDiffEqAlgorithm ? "ode" : "other"
    return name, kind, SciMLBase.isadaptive(alg), kind != "ode" || OrdinaryDiffEqCore.isimplicit(alg)
end

is_backend(value) = value isa KernelAbstractions.Backend

is_callable(value) = value isa Union{Function, Type}
name_of(value) = value isa Union{Function, DataType, UnionAll} ? String(nameof(value)) : string(value)
defines(home::Module, name::String) = isdefined(home, Symbol(name))
value_in(home::Module, name::String) = getfield(home, Symbol(name))
run_source(home::Module, source::String) = include_string(home, source, "seval")
