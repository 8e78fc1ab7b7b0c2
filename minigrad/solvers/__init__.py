"""Solvers: `mg.odeint` for ordinary differential equations, and `mg.find_root` for systems of equations.

Both are ordinary tensor code on the loops of `transforms/`. So they need no ops of their own, and `mg.jit`, `mg.vmap`,
`mg.export` and the derivatives treat them like any of the user's functions.

Terms:

- The **state** `y` is what a differential equation describes, and its **slope** is `dy/dt`.
- A **step** advances the state by a time `h`. An **adaptive** method estimates each step's error, and **rejects** a
  step whose error is above the tolerance.
- An equation is **stiff** if some of its motions die away far more quickly than the solution changes.
- A **sensitivity** is the derivative of the state with respect to the first state or to a parameter.

The files, in reading order:

1. `ode.py` has `odeint`, which checks its arguments and picks a method.
2. `methods.py` has one step of each method.
3. `step_control.py` chooses the sizes of the steps, and `sensitivity.py` makes them small enough for derivatives too.
4. `adaptive.py` has the loops that take those steps, and read off the states at the times that the user asks for.
   `loops.py` has two tools for them.
5. `roots.py` has `find_root`.
6. `vectors.py` joins the tensors of a tree into one vector, and `settings.py` checks the tolerances.
"""
