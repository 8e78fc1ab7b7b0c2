"""Transforms, which turn a function into another function, and the loops and branches that `mg.jit` can compile.

Terms:

- A **tree** is a nested value, such as a dict of lists. Its **leaves** are the tensors or other values at the bottom.
- A **primal** is an input of a function that is being differentiated, and a **tangent** is a direction of change for
  it. A **cotangent** is a gradient: that of some final number with respect to an output or an input.
- A **vjp** (vector-Jacobian product) takes cotangents from outputs back to inputs. The function that does so is a
  **pullback**. A **jvp** (Jacobian-vector product) takes tangents from inputs forward to outputs.
- A **mapped** tensor stands for one example of a `vmap`, and holds all the examples.
- A loop's **body** is the function that it repeats. The **carry** is what each iteration hands to the next.
- To **trace** a function is to run it without values, and note its ops in a graph. See `graph/`.

The files, in reading order:

- `derivatives.py` has `grad` and `vjp`, which are reverse mode. `variables.py` prepares their arguments.
- `batching.py` has `vmap`.
- `forward_mode.py` has `jvp`, and `tangent_rules.py` its chain rule for one op.
- `jacobians.py` has `jacrev`, `jacfwd`, `jacobian` and `hessian`. `columns.py` follows all of a Jacobian's columns.
- `substitution.py` has `functional_call`, which runs a module on other weights.
- `rebinding.py` makes the closures and methods inside a copied module refer to the copy.
- `control.py` has `scan`, `fori_loop`, `while_loop` and `cond`.
- `carries.py` flattens and checks the trees that pass through those.
- `loop_op.py` has the single op that all four become when they are traced, and its derivative and batching rules.
- `uneven_loops.py` chooses how a mapped loop runs if its examples stop at different times.
- `body_effects.py` deals with a body that changes Python state.
- `graph_derivatives.py` differentiates a graph, for loops and for `remat`.
- `rematerialisation.py` has `remat`, which saves memory by computing a function twice.
- `custom_derivatives.py` has `custom_vjp`, with its op in `attached_rules.py` and its trees in `tensor_templates.py`.
- `closures.py` finds the tensors that a function closes over, and runs the function on others, for the solvers.
- `probes.py` has the fixed, irregular numbers with which a derivative is checked in one direction.

`signatures.pyi` tells type checkers what the derivatives return.
"""
