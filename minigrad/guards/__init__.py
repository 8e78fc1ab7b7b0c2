"""Guards: finding the Python state that a function reads as it runs, and telling later whether that has changed.

`mg.jit` runs a function's Python once, and on later calls runs only the compiled tensor ops. Any Python value that
the function read is baked into those ops:

    scale = 2.0
    step = mg.jit(lambda x: x * scale)
    step(x)      # The Python runs, and the compiled code multiplies by 2.
    scale = 3.0
    step(x)      # The compiled code would now be wrong, so the Python has to run again.

This package notices that the first call read the global `scale`, and checks before each later call that `scale` is
still 2.0. It "fails closed": if it cannot be sure what the function has read, the Python runs again.

Terms:
    place: Somewhere that a Python value is kept, such as a global, an attribute, a key of a dict or a closure's cell.
    guard: One place, together with the value that it held when it was first read. A guard *holds* for as long as the
        place still has that value. Most guards can also *undo* a change, by writing the old value back.
    read set: The guards on all the places that one run of a function may have read.
    unguardable read: The use of a value whose changes cannot be detected, such as an iterator or the clock.
    holder: An object that has attributes: an instance, a class, a Python module or a function.
    trusted library: A library, such as NumPy or `math`, that is assumed to compute from its arguments alone.
    to follow a function: To be told of each of its lines just before the line runs, as a debugger is.

The files, in reading order:
    guard_kinds.py: `Guard`, and the functions that make a guard for each kind of place.
    guard_set.py: Checking many guards quickly, before each call.
    line_tracer.py: Following a running function with `sys.settrace`.
    bytecode.py, opcodes.py: Working out from its bytecode which names a line reads.
    read_set.py: Turning those names into guards. This is the heart of the package.
    value_guards.py: Guarding everything inside a value, such as the items of a list.
    module_guards.py: Guarding which layers and parameters an `nn.Module` holds.
    trust.py: The lists of trusted libraries and of immutable types.
    loop_bodies.py: Using the same machinery on the body of a compiled loop or branch.
"""
