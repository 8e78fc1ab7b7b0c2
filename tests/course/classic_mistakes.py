"""Mistakes that students make. Each row is a task, the solution's code, the wrong code, and words of the right hint."""

CENTRAL = "(f(x + h) - f(x - h)) / (2 * h)"
NO_GRAD_EXIT = "    try:\n        yield\n    finally:\n        mode.grad = before"
SHIFT = "logits - logits.data.max(axis=-1, keepdims=True)"
LOG_SOFTMAX = "shifted - shifted.exp().sum(-1, keepdims=True).log()"
RECURSIVE_SWEEP = """    def visit(out, g):
        grads.accumulate(out, g)
        for x, part in pull_back(out, g):
            visit(x, part)

    grads = Gradients()
    visit(result, seed)
    return grads
"""
RECURSIVE_TAPE = """    def visit(tensor):
        if tensor.id not in found:
            found[tensor.id] = tensor
            for x in tensor.node.inputs if tensor.node else ():
                visit(x)

    waiting = [visit(result) for result in results][:0]
"""

MISTAKES = [
    ("1.1", CENTRAL, "(f(x + h) - f(x)) / h", "one-sided"),
    ("1.1", CENTRAL, "(f(x + h) - f(x - h)) / h", "divide by 2 * h"),
    ("1.1", CENTRAL, "(f(x + h) - f(x - h)) / 2 * h", "multiplies by h"),
    ("1.1", f"return {CENTRAL}", CENTRAL, "`return` is missing"),
    ("1.1", CENTRAL, "1.0", "central difference is"),
    ("1.2", "gradient = np.zeros(x.shape)", "gradient = np.zeros_like(x)", "cannot hold fractions"),
    ("1.2", "nudge[index] = h", "nudge[...] = h", "one element moves"),
    ("1.2", "nudge[index] = h", "nudge[index] = h; x += nudge", "does not put it back"),
    ("1.3", "float(gap / size) if size else 0.0", "float(gap)", "absolute error"),
    ("1.3", "float(gap / size) if size else 0.0", "float(gap / size)", "0 / 0"),
    ("1.3", "if size else", "if a.any() else", "*both* arrays"),
    ("1.4", "rng.normal(size=np.shape(f(x)))", "np.ones(np.shape(f(x)))", "g is all ones"),
    ("1.4", "size=np.shape(f(x))", "size=x.shape", "shape of `f(x)`"),
    ("2.1", "self.id = tick()", "self.id = id(self)", "is an address"),
    ("2.1", "np.array(data, dtype=np.float64)", "np.asarray(data, dtype=np.float64)", "makes no copy"),
    ("2.1", "np.array(data, dtype=np.float64)", "np.array(data)", "dtype=np.float64"),
    ("2.2", "and any(", "and all(", "*any* of its inputs"),
    ("2.2", "if mode.grad and any", "if any", "does not test `mode.grad`"),
    ("2.2", ".forward(*arrays, **attrs)", ".forward(*arrays)", "`**attrs`"),
    ("2.2", "Node(primitive, inputs, attrs)", "Node(primitive, operands, attrs)", "tensors of `inputs`"),
    ("2.3", "mode.grad = before", "mode.grad = True", "Restore the earlier value"),
    ("2.3", NO_GRAD_EXIT, "    yield\n    mode.grad = before", "`finally`"),
    ("2.4", "in sorted(found)]", "in found]", "sort the tensors by id"),
    ("2.4", "    waiting = list(results)\n", RECURSIVE_TAPE, "recursion stops"),
    ("2.4", "waiting.pop()", "waiting[-1]", "endless loop"),
    ("3.1", "return g, -g\n", "return g, g\n", "the sign is wrong"),
    ("3.1", "g * b, g * a", "g * a, g * b", "wrong order"),
    ("3.1", "g * b, g * a", "b, a", "multiply it by g"),
    ("3.1", "g * b, g * a", "g * b.data, g * a.data", "cuts the tape"),
    ("3.1", "-g * out / b", "-g * a / b", "b squared"),
    ("3.2", "x ** (exponent - 1)", "x ** exponent", "go down by one"),
    ("3.2", "return (g / x,)", "return g / x", "needs a comma"),
    ("3.2", "(1 - out * out)", "(1 - x * x)", "not the input x"),
    ("3.2", "(1 - out * out)", "(1 - np.tanh(x) ** 2)", "given to a NumPy function"),
    ("3.2", "g * (x > 0)", "g * (g > 0)", "the test is on g"),
    ("3.2", "g * (x > 0)", "g if x > 0 else g * 0", "slope 1 where x > 0"),
    ("3.3", "self.by_id[tensor.id] + part", "part", "overwrites"),
    ("3.3", "part = self.by_id[tensor.id] + part", "self.by_id[tensor.id].data += part.data; return", "in place"),
    ("3.4", "reversed(tape(result))", "tape(result)", "newest tensor to the oldest"),
    ("3.4", "grads.accumulate(x, part)", "grads.by_id[x.id] = part", "sum over all its uses"),
    ("3.4", "    grads = Gradients()\n", RECURSIVE_SWEEP, "follows each path"),
    ("4.1", "g.transpose(inverse)", "g.transpose(axes)", "inverse permutation"),
    ("4.1", "g.transpose(inverse)", "g.reshape(x.shape)", "does not move any elements"),
    ("4.2", "g.reshape(kept_shape).broadcast_to", "g.broadcast_to", "summed axes are missing"),
    ("4.2", "math.prod(x.shape[i] for i in axis)", "x.data.size", "size of all of x"),
    ("4.3", "grad.sum(stretched, keepdims=True)", "grad.sum(stretched)", "keepdims=True"),
    ("4.3", "grad.sum(tuple(range(added)))", "grad.sum(0) if added else grad", "several axes in front"),
    ("4.3", "grad.sum(tuple(range(added)))", "grad.mean(tuple(range(added)))", "averaged"),
    ("4.4", "g @ b.mT, a.mT @ g", "g @ b, a.mT @ g", "lacks a transpose of b"),
    ("4.4", "g @ b.mT, a.mT @ g", "g @ b.mT, g @ a.mT", "wrong order"),
    ("5.1", "isinstance(value, Parameter)", "isinstance(value, Tensor)", "only a `Parameter`"),
    ("5.1", "(list, tuple)", "list", "inside a tuple"),
    ("5.2", "math.sqrt(2 / fan_in)", "2 / fan_in", "is the variance"),
    ("5.2", "math.prod(shape[1:])", "shape[0]", "counts the outputs"),
    ("5.2", "math.prod(shape[1:])", "shape[1]", "product of all the axes"),
    ("5.3", "self.weight.mT", "self.weight", "not transposed"),
    ("5.4", SHIFT, "logits", "exp overflows"),
    ("5.4", SHIFT, "logits - logits.data.max()", "Each row needs its own"),
    ("5.4", "sum(-1, keepdims=True)", "sum(-1)", "lacks keepdims"),
    ("5.4", LOG_SOFTMAX, "(shifted.exp() / shifted.exp().sum(-1, keepdims=True)).log()", "rounded to 0"),
    ("5.5", "* one_hot", "* Tensor(one_hot)", "on the default device"),
    ("5.5", ".sum(-1).mean()", ".sum()", "Take their mean"),
    ("5.5", ".sum(-1).mean()", ".mean()", "over the classes too"),
    ("5.5", "return -(log_softmax", "return (log_softmax", "the sign is wrong"),
    ("6.1", "param - lr * velocity", "param + lr * velocity", "uphill"),
    ("6.1", '{"velocity": velocity}', "state", "returns the old state"),
    ("6.1", "return param - lr * velocity,", "param -= lr * velocity; return param,", "write in place"),
    ("6.2", "(np.sqrt(square) + self.epsilon)", "np.sqrt(square + self.epsilon)", "outside the square root"),
    ("6.3", "m_hat / (np.sqrt(v_hat)", "m / (np.sqrt(v)", "the bias correction is missing"),
    ("6.3", 'state["step"] + 1', 'state["step"]', "Count from 1"),
    ("6.3", "(1 - lr * self.weight_decay)", "(1 - self.weight_decay)", "not multiplied by lr"),
    ("6.3", '{"m": m, "v": v, "step": step}', '{"m": m_hat, "v": v_hat, "step": step}', "*without* their corrections"),
    ("6.4", "if param.id not in self.states:", "if True:", "starts afresh"),
    ("6.4", "continue", "return", "go on to the others"),
    ("6.4", "gradients.remove(param.id)", "grads.by_id.get(param.id)", "updated twice"),
    ("7.1", "[size + 1] * left_over", "[size] * left_over", "are lost"),
    ("7.2", "copy.deepcopy(model)", "copy.copy(model)", "shares its parameters"),
    ("7.3", "weight / sum(multi.weights)", "1 / len(multi.weights)", "count equally"),
    ("7.3", "Tensor(grads.by_id[id].data, device=target)", "grads.by_id[id]", "copy each gradient to one device"),
    ("7.4", "start += size", "pass", "starts where the last one ended"),
    ("7.4", "if size > 0:", "if True:", "no examples"),
    ("8.1", "np.add.at(total, indices, rows)", "total[indices] += rows", "repeated index"),
    ("8.2", "every_window[:, :, ::stride, ::stride]", "every_window", "stride is ignored"),
    ("8.3", ".transpose((0, 2, 3, 1, 4, 5))", ".transpose((0, 2, 3, 4, 5, 1))", "Transpose before you reshape"),
    ("8.3", "rows, columns, filters)).transpose((0, 3, 1, 2))", "filters, rows, columns))", "takes a transpose"),
    ("8.3", "weight.reshape((filters, -1))", "weight.reshape(filters, -1)", "one tuple"),
    ("8.4", "windows(x, size, size)", "windows(x, size, 1)", "windows overlap"),
    ("8.4", "np.eye(size * size)[flat.data.argmax(axis=-1)]", "flat.data == flat.data.max(-1, keepdims=True)", "tie"),
    ("9.1", "(variance + eps) ** 0.5", "(variance**0.5 + eps)", "under the square root"),
    ("9.1", "(variance + eps) ** 0.5", "(variance.data + eps) ** 0.5", "depend on x too"),
    ("9.2", " / math.sqrt(features)", "", "not divided by sqrt"),
    ("9.2", "k=1)", "k=1).T", "hides the past"),
    ("9.2", "k=1)", "k=0)", "hides the diagonal"),
    ("9.2", "query.shape[-2:]", "value.shape[-2:]", "size of a value"),
    ("9.3", "attended.transpose((0, 2, 1, 3))", "attended", "undo both"),
    ("9.4", " + take(self.position_embedding, np.arange(tokens.shape[1]))", "", "position embedding is missing"),
    ("9.4", "x = x + self.mlp", "x = self.mlp", "residual connection around the MLP"),
    ("9.5", "tokens[:, 1:]", "tokens[:, :-1]", "not shifted"),
    ("10.1", "sweep(f(variable), Tensor(1.0, device=x.device))", "f(variable).backward()", "not `backward`"),
    ("10.1", "x * 1 if", "x if", "from outside is counted too"),
    ("10.1", "requires_grad=True, device=x.device", "requires_grad=True", "on the default device"),
    ("10.2", "grad(f)(point)", "grad(f)(x)", "inner gradient is taken at x"),
    ("10.3", "Tensor(example, requires_grad=True)", "Tensor(example)", "requires_grad=True"),
    ("10.4", "if length > 1:", "if True:", "length 1 is broadcast"),
    ("10.4", "reversed(counters)", "reversed(counters[: len(shape)])", "*last* counters"),
    ("10.5", "return zeroing_code(out) + loops(shape, f", "return loops(shape, f", "zeroing_code"),
    ("10.5", "zeroing_code(out) + loops(shape, f", "zeroing_code(out) + loops(out.shape, f", "has no loop"),
    ("10.5", "+= {product};", "+= {product}", "semicolon"),
]
