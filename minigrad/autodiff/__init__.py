"""Reverse-mode automatic differentiation: the backward sweep over the tape, and the gradient maps that it returns.

The main path, in reading order:

- `sweep.py`: the loop that carries gradients from the loss back to the leaves.
- `visits.py`: what that loop does at each node. `saved_inputs.py` checks that the node is still usable.
- `backward.py`: `Tensor.backward`, which starts a sweep and collects the results.
- `gradient_maps.py`: `Gradients`, the map from tensor id to gradient, and its relatives.
- `grad_adaptor.py`: how an optimizer reads such a map.
- `accumulation.py`: adding up the gradients of a tensor that was used several times.
- `pruning.py`: finding the part of the tape that `mg.grad` has to visit.

Ops that are more than a forward function and a derivative rule:

- `multiple_outputs.py`: ops with several results.
- `custom.py`: `mg.custom_op`, for a user's own ops.
- `by_definition.py`: composite ops that are differentiated through their definitions.

Two rare cases, in which the sweep must carry more than gradients. Skip these files on a first reading:

- `annotations.py`: the overview, and the code that joins both cases to the sweep.
- `conditional_gradients.py`: gradients that exist only if a compiled branch is taken.
- `zero_times_infinity.py`: what to do when a zero gradient meets an infinite slope.
- `singularities.py`: which ops can have an infinite slope.
- `tape_survey.py`: the check before each sweep that finds out whether either case can arise.

Helpers for `nn` and `optim`:

- `models.py`: `Parameter`, and finding the parameters of a model.
- `derived_classes.py`: subclasses that are created at run time and can still be pickled.

Terms:

- The *tape* is the web of nodes that the forward pass leaves behind, one `Node` for each op.
- A *leaf* is a tensor with no node, such as a parameter.
- A tensor's *source* is its node, or the tensor itself if it is a leaf. A sweep collects gradients by source.
- A *sweep* is one backward pass over the tape. A *seed* is a gradient that the sweep starts from.
- An op's *derivative rule*, or *vjp* (vector-Jacobian product), turns the gradient of the op's result into the
  gradients of its inputs. To apply the vjp is to *pull back* the gradient.
- A *cotangent* is the mathematical name for such a gradient. The class `Cotangent` is a gradient with
  *annotations*, the extra tensors that the sweep carries in the two rare cases above.
- `needs` is a list that says, for each input of an op, whether that input needs a gradient.
"""
