"""The stages, one to a module.

Each has `Settings`, `Inputs`, and `run(settings, inputs, out, runtime)`, which writes the folder `out` and returns the
counts for its manifest. The settings and the inputs are its cache key, and it is given nothing else that could change
its output. `LIBRARIES` names the packages whose versions the manifest records.
"""
