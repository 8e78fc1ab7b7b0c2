"""The built-in update rules, one family to a file. Read `sgd.py` first, and then `adam.py`.

An update rule is the maths of one optimizer for one tensor. It is written as a config: a frozen dataclass whose fields
are the hyperparameters, with two methods.

- `init_state(param)` returns the tensors that the optimizer keeps for a parameter between steps, such as a momentum.
- `update(lr, param, grad, state)` returns the new parameter and the new state, and changes nothing in place.

`OptimizerAdaptor` (see `optim/adaptor.py`) calls both. It has already clipped the gradient that it passes to `update`.
It has also added `weight_decay * param` to it, unless the class sets `decoupled_weight_decay` and so applies the decay
itself. That is why the first equation in most docstrings has no line of its own in `update`.
"""
