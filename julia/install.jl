# julia --project=DIR install.jl LOCK [PACKAGE...] [--add PACKAGE...]
#
# Give the active project these packages, at the versions in the Manifest LOCK. What LOCK has is
# copied from it and not resolved, since the registry narrows a release's compat after the fact.
# The resolver runs only for other packages, and the copied entries are pinned against it.

import Pkg, TOML

read_toml(path) = isfile(path) ? TOML.parsefile(path) : Dict{String, Any}()
write_toml(path, table) = open(io -> TOML.print(io, table; sorted = true), path, "w")
section(table, names...) = foldl((t, name) -> get!(t, name, Dict{String, Any}()), names; init = table)

"The entries of the Manifest `lock` that `names` need, pinned."
function needed(lock, names)
    locked, found, waiting = read_toml(lock)["deps"], Dict{String, Any}(), collect(names)
    while !isempty(waiting)
        name = pop!(waiting)
        haskey(found, name) && continue
        haskey(locked, name) || continue
        entry = only(get!(found, name, locked[name]))
        haskey(entry, "path") && (entry["path"] = realpath(joinpath(dirname(lock), entry["path"])))
        haskey(entry, "git-tree-sha1") && (entry["pinned"] = true)
        append!(waiting, get(entry, "deps", ()))
        # A Manifest gives only the name of a weak dependency that it holds, and this one may not.
        if get(entry, "weakdeps", nothing) isa Vector
            entry["weakdeps"] = Dict(x => only(locked[x])["uuid"] for x in entry["weakdeps"])
        end
    end
    return found
end

sources(entries) = [get(x, key, nothing) for x in entries for key in ("git-tree-sha1", "path")]

"The entry without its version, if the resolver chose that and not the user."
function loosened(entry)
    own = haskey(entry, "path") || haskey(entry, "repo-url") || get(entry, "pinned", false)
    return own ? entry : filter(field -> !(first(field) in ("version", "git-tree-sha1")), entry)
end

"The resolver's log as a sentence. `others` are the project's packages that have no pin."
function conflict(log, others, pins)
    names_in(text) = [m[1] for m in eachmatch(r"(\w+) \[[0-9a-f]{8}\]", replace(text, r"\e\[[0-9;]*m" => ""))]
    # The log begins with the package that ran out of versions, and marks what took its last one.
    blow = match(r"[^\n]*no versions left.*"s, log)
    involved = unique([first(names_in(log)); names_in(blow === nothing ? "" : blow.match); names_in(log)])
    culprit = first([intersect(involved, others); involved])
    rivals = filter(name -> name != culprit && (name in others || haskey(pins, name)), involved)
    isempty(rivals) && return "$culprit has no version that can be installed on Julia $VERSION."
    rival = first(rivals)
    pinned = haskey(pins, rival) ? " $(get(only(pins[rival]), "version", "")), which bridge pins" : ""
    return "$culprit conflicts with $rival$pinned."
end

function install(lock, required, added)
    project_file = touch(Base.active_project())
    manifest_file = something(Base.project_file_manifest_path(project_file), joinpath(dirname(project_file), "Manifest.toml"))
    project, present = read_toml(project_file), section(read_toml(manifest_file), "deps")
    direct = section(project, "deps")
    wanted = union(added, required, keys(direct))
    pins = needed(lock, wanted)
    others = filter(!in(keys(pins)), wanted)
    moved = any(name -> sources(pins[name]) != sources(get(present, name, ())), keys(pins))

    merge!(direct, Dict(name => only(pins[name])["uuid"] for name in setdiff(wanted, others)))
    filter!(source -> !haskey(pins, first(source)), get(project, "sources", Dict()))
    if !isempty(added)
        ours = section(project, "preferences", "BridgeEngine")
        ours["added"] = union(get(ours, "added", String[]), added)
    end
    write_toml(project_file, project)

    # Pkg's default, when it cannot keep every version, ends by ignoring what is pinned.
    function settle(kept, preserve = Pkg.PRESERVE_ALL)
        deps = merge(kept, pins)
        write_toml(manifest_file, Dict("julia_version" => string(VERSION), "manifest_format" => "2.0", "deps" => deps))
        if !issubset(others, keys(direct))
            Pkg.add(setdiff(others, keys(direct)); preserve)
        elseif moved && !isempty(others)
            Pkg.develop(; path = only(pins["BridgeEngine"])["path"], preserve)
        end
    end

    # The project's other packages keep their versions, unless they stand in the way.
    attempts = isempty(others) ? [Dict()] : [present, Dict(name => loosened.(x) for (name, x) in present)]
    for kept in attempts
        try
            settle(kept)
            break
        catch error
            error isa Pkg.Resolve.ResolverError || rethrow()
            kept === last(attempts) && Pkg.Types.pkgerror("$(error.msg)\n\n$(conflict(error.msg, others, pins))")
        end
    end
    Pkg.instantiate()
    Pkg.precompile(strict = true)
end

ENV["JULIA_PKG_PRECOMPILE_AUTO"] = "0"
let cut = something(findfirst(==("--add"), ARGS), length(ARGS) + 1)
    try
        install(ARGS[1], ARGS[2:(cut - 1)], ARGS[(cut + 1):end])
    catch error
        error isa Pkg.Types.PkgError || rethrow()
        println(stderr, error.msg)
        exit(1)
    end
end
