"""The compiler's target for `mg.export`: C that needs no threads, no heap and no extension of the language.

It reuses the CPU target's kernels where they are plain C. `exporters/c_files.py` assembles the final file.

Three passes prepare the ops:

- `folding.py` computes at export time whatever depends only on constants.
- `products.py` lays out the operands of matrix products, and writes the calls of the functions in `products.h`.
- `expressions.py` respells each op's C expression so that any C or C++ compiler accepts it.

Then the file is written:

- `plans.py` fuses the ops into kernels and puts those in order.
- `emit.py` writes the statements of the exported function.
- `preamble.py` chooses the hand-written headers that the file starts with, of which the first is `prelude.h`.
- `names.py` turns the user's names into safe identifiers and comments.
"""
