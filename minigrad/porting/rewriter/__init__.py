"""The rewriter behind `python -m minigrad port`, which turns a PyTorch script or notebook into one for minigrad.

It never runs the program. It works out what each value is, rewrites what is certain, and leaves a `# PORT:` comment
wherever the meaning could otherwise change. It needs libcst, and nothing imports it until the command is run.

The files, in reading order:

- `command.py` reads the file, writes the port and prints the report. `documents.py` knows scripts and notebooks.
- `rewrite.py` is the pass over the whole program. `assembly.py` puts the new statements together, and `layout.py` keeps
  the comments and the blank lines around them.
- `syntax.py` has helpers for libcst's trees.

What is worked out first:

- `values.py` describes a value: a tensor, an array, a module and so on.
- `inference.py` finds the value of each expression, and `library_values.py` knows what the libraries return.
- `facts.py` holds the results, and answers questions about the shape of the program.
- `gradient_events.py` and `gradient_flow.py` follow the gradients from `backward()` to `step()`.
  `partial_clearing.py` finds the programs that they cannot follow exactly.

How one place is rewritten:

- `program.py` has `Site`, through which a rule builds code and leaves comments.
- `expressions.py` chooses what to do with a node, `methods.py` decides whose method a call is, and `calls.py` finds
  the way to port a call.
- `names.py` and `imports.py` turn PyTorch's names into minigrad's, and `signatures.py` fits the arguments.
- `table_rules.py` applies the exact rows of `../table.py`, which is the table that gives errors their hints.
- `rules/` has the ports that no row could express.
"""
