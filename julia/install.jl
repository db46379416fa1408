# Put BridgeEngine into the active project, with the vendors' packages that the arguments name.
# A Manifest that is already there keeps its versions, as far as the pins allow.

import Pkg

present = keys(Pkg.project().dependencies)
Pkg.develop(path = @__DIR__)
# juliacall loads PythonCall by name, and the README of diffeqpy does so with SparseArrays.
wanted = setdiff(["PythonCall", "SparseArrays", ARGS...], present)
isempty(wanted) || Pkg.add(wanted)
Pkg.instantiate()
Pkg.precompile(strict = true)
