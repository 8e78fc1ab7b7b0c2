"""`mg.jit`: running a function's Python once, and from then on running only compiled code, for as long as that is safe.

To *trace* a function is to run its Python while a tracer (`graph/tracing.py`) collects the tensor ops into a graph
instead of computing them. The compiler turns the graph into C or CUDA. This package decides, on every call, whether
that code would still do what the Python would do. A call goes one of four ways, of which the first is the quickest:

1. **Replay.** An earlier trace was made for arguments like these, and the Python values that it read are unchanged.
   Its compiled code runs, and none of the function's Python does.
2. **New trace.** No cached trace fits. The Python runs under the tracer, while `guards/` notes what it reads. The
   trace is then compiled and run, and is cached if later calls can safely replay it.
3. **Rerun.** Traces of this function keep proving useless, perhaps because it increments a counter on every call. The
   Python runs, but its ops are only compared with those of earlier calls, whose compiled code then does the work.
4. **Eager mode.** The function runs op by op, as without `mg.jit`. This is the last resort.

For example:

    @mg.jit
    def step(x, lr): ...

    step(x, 0.1)        # a new trace, which is compiled
    step(x, 0.05)       # a replay, since tensors and floats are inputs of the compiled code
    step(x[:7], 0.05)   # a new trace, since the shape has changed
    model.eval()
    step(x, 0.05)       # a new trace, since the guard on `model.training` has failed

Terms:
    leaf: A tensor, an array or a number among the arguments, which may be nested in tuples, dicts and the like.
    description: All that is left of the arguments once the leaves' values are taken out: structure, shapes, dtypes,
        strings and so on. Each description has traces of its own.
    guard: A check that one Python variable, attribute or container still has the value that a trace read.
    proxy: An object that the traced function gets in place of a number or an array. It behaves like the real value,
        and notes what is done with it, so that the value can differ in a replay.
    state: The tensors that the function finds by itself rather than among its arguments, such as parameters. Compiled
        code reads and writes their memory directly.
    host value: A number that compiled code gets from Python on each call, such as the rate from a schedule.
    escaped tensor: A tensor that is made during a trace and outlives the call other than by being returned.

The files, in reading order:
    jitted.py: `mg.jit` itself, which looks for a cached trace that fits the call.
    arguments.py, signatures.py: Splitting the arguments into leaves and a description.
    cached_trace.py: One trace: which calls it fits, and how it is replayed.
    trace_cache.py: Choosing between a new trace, a rerun and eager mode when no trace fits.
    trace_attempt.py: Tracing the function once, and judging whether later calls can replay the trace.
    proxies.py, array_proxies.py, argument_expressions.py: Proxies, and what Python computes from them.
    results.py: Rebuilding the returned value on each replay, and giving escaped tensors their values.
    reruns.py, event_tree.py, rerun_tracer.py, grouped_events.py: Reruns.
    compile_budget.py: Limiting the compiles of a function whose ops keep changing.
    schedule_callbacks.py: Calling a user's learning-rate schedule safely from compiled code.
    fast_dispatch.py, batch_loop.py: Replaying one call, or a whole pass over a data loader, from C.
    crosscheck.py: `check=True`, which compares each replay with eager mode.
    history.py, report.py, origins.py, progress.py: Warnings, `step.report()` and the progress line.
"""
