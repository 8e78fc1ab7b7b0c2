"""The table of porting hints: code from PyTorch, JAX and NumPy, each with the line to write in minigrad.

`advice.py` parses the table, and its hints end up in error messages. A row has the form

    what the user typed -> what to write instead  # an optional note

A row with `=>` in place of `->` is *exact*: its two sides agree for any arguments, and not only for those shown.
`python -m minigrad port` rewrites programs with the exact rows and with the rows under Keywords. It quotes the others
in the comments that it leaves. An exact row for `np` holds for `torch` too.

Names in braces make one hint each, and `{}` on the right stands for the name. So `x.{tril triu}() -> mg.{}(x)` is two
hints. A long row's note goes on the next line. The headings group the rows, and `advice.py` gives some headings a
special meaning.

In the rows, `x`, `y` and `a` are matrices, `v` is a vector, `z` has three axes, `p` holds probabilities, `w` is a
parameter, and `h` is the result of an op. `opt` is a bound optimizer such as `optim.SGD(model, lr)`, which is the kind
that a PyTorch program has, and `adaptor` is one from `config.init()`. The tests run both sides of every row, and
`python -m tests.test_porting_hints` copies the table into docs/coming_from.md.
"""

TABLE = """
## Gradients
w.grad -> grads = loss.backward(); grads[w]  # Each backward pass returns its own gradients.
w.grad = None -> grads = loss.backward()  # There is nothing to clear.
opt.zero_grad() -> grads = loss.backward()  # There is nothing to clear: backward() returns new gradients.
model.zero_grad() -> grads = loss.backward()  # There is nothing to clear: backward() returns new gradients.
h.retain_grad() -> loss.backward(keep=[h])[h]  # keep= asks for the gradient of an intermediate result.
h.register_hook(f) -> h = mg.custom_op(lambda h: h, lambda g, out, h: f(g))(h)
w.requires_grad_() -> w.requires_grad = True
w.detach_() -> w = w.detach()
w.data -> w.detach()  # It is a copy. To change w, as in nn.init.normal_(w.data), leave out .data.
w.data = y -> w.assign(y)
w.data -= y -> w.assign(w - y)
w.data *= mask -> w.assign(w * mask)  # Inside forward, leave w alone, and compute with w * mask in its place.
w.is_leaf -> w in loss.backward()  # Among the tensors that need a gradient, backward() has entries for the leaves.
h.grad_fn -> mg.draw(h)  # It draws the ops that computed h.
torch.autograd.grad(loss, w) -> loss.backward()[w]
torch.autograd.grad(loss, h, create_graph=True) -> loss.backward(create_graph=True, keep=[h])[h]  # If an op made h.
torch.autograd.Variable(x, requires_grad=True) -> mg.tensor(x, requires_grad=True)
torch.autograd.Function -> mg.custom_op(mg.exp, lambda g, out, x: g * out)  # Pass the function and its derivative.
torch.autograd.functional.{jacobian hessian}(g, v) -> mg.{}(g)(v)
torch.autograd.gradcheck(g, w.double()) -> mg.testing.gradcheck(g, w)
torch.autograd.detect_anomaly() => mg.detect_anomaly()
torch.inference_mode() => mg.no_grad()
torch.set_grad_enabled(True) -> mg.enable_grad()  # Use it, or mg.no_grad(), in a with block.
torch.func.{grad hessian vmap jacrev jacfwd}(g)(x) -> mg.{}(g)(x)
torch.func.functional_call(model, model.state_dict(), (x,)) -> mg.functional_call(model, model.state_dict(), x)
jax.lax.stop_gradient(x) -> x.detach()

## Types and devices
x.float() => x.astype("float32")
x.double() => x.astype("float64")
x.{half bfloat16}() -> x.astype("float32")  # There is no half precision.
x.long() => x.astype("int64")
x.int() => x.astype("int32")
x.short() => x.astype("int16")
x.byte() => x.astype("uint8")
x.bool() => x.astype("bool")
x.type(torch.int64) -> x.astype("int64")
x.type_as(idx) => x.astype(idx.dtype)
x.is_floating_point() => x.dtype.kind == "f"
torch.float => mg.float32
torch.{float16 bfloat16 half} => mg.float32  # There is no half precision.
torch.double => mg.float64
torch.long => mg.int64
torch.int => mg.int32
x.cpu() => x.to("cpu")  # x.numpy() works on any device.
x.cuda() => x.to("cuda")
x.is_cuda => x.device.kind == "cuda"
device.type => device.kind
torch.device("cpu") -> mg.Device("cpu")  # The plain string works too.
torch.cuda.is_available() => any(device.kind == "cuda" for device in mg.devices())
torch.cuda.device_count() => sum(device.kind == "cuda" for device in mg.devices())
torch.accelerator.is_available() => any(device.kind == "cuda" for device in mg.devices())
torch.autocast("cpu") -> model.astype("float32")  # Leave it out: there is no half precision.
torch.amp.GradScaler("cpu") -> opt.step(grads)  # With no half precision, there is nothing to scale.
torch.backends.cudnn.deterministic -> mg.seed(0)  # Leave it out: there are no such switches.
x.{to_sparse to_dense}() => x  # There are no sparse tensors. For a large graph, sum over its edges with x.at[].add.
jax.device_put(x) -> x.to("cpu")
jax.device_get(x) -> x.numpy()
x.block_until_ready() -> x.numpy()  # Reading the values waits until they are computed.

## Making tensors
x.clone() => x.copy()
x.contiguous() => x  # Every op accepts any memory layout.
torch.channels_last -> images  # Leave it out: every op accepts any memory layout.
np.ascontiguousarray(x) -> x  # Every op accepts any memory layout.
np.copy(x) -> x.copy()
torch.from_numpy(array) => mg.tensor(array)  # It is a copy.
torch.as_tensor(array) => mg.asarray(array)
torch.FloatTensor([1, 2]) -> mg.tensor([1, 2], "float32")
torch.LongTensor([1, 2]) -> mg.tensor([1, 2], "int64")
torch.is_tensor(x) => isinstance(x, mg.Tensor)
np.ndarray -> mg.Tensor
jax.Array -> mg.Tensor
x.new_zeros((2, 3)) -> mg.zeros((2, 3), x.dtype, x.device)
x.new_ones((2, 3)) -> mg.ones((2, 3), x.dtype, x.device)
x.new_full((2, 3), 7) => mg.full((2, 3), 7, x.dtype, x.device)
x.new_tensor([1, 2]) => mg.tensor([1, 2], x.dtype, x.device)
np.identity(3) -> mg.eye(3)
np.logspace(0, 2, 5) -> 10 ** mg.linspace(0, 2, 5)
jax.numpy.zeros(3) -> mg.zeros(3)  # NumPy's functions are in mg itself.

## Shapes
x.{numel nelement}() => x.size
x.{dim ndimension}() => x.ndim
x.nbytes => x.size * x.dtype.itemsize
torch.Size([2, 3]) => tuple([2, 3])
x.view(-1, 2) -> x.reshape(-1, 2)
x.{view_as reshape_as}(y) => x.reshape(y.shape)
x.unsqueeze(1) => mg.expand_dims(x, 1)  # Or x[:, None].
torch.flatten(z, 1) -> z.reshape(len(z), -1)
z.unflatten(2, (2, 2)) -> z.reshape(*z.shape[:2], 2, 2)
z.permute(2, 0, 1) -> z.transpose(2, 0, 1)
z.{movedim moveaxis}(0, 2) => mg.moveaxis(z, 0, 2)
x.t() => x.T
v.{expand broadcast_to}((4, 3)) -> mg.broadcast_to(v, (4, 3))  # Give every size, with no -1.
v.expand_as(x) => mg.broadcast_to(v, x.shape)
x.tile((2, 1)) -> mg.tile(x, (2, 1))
x.repeat_interleave(2, dim=0) => x.repeat(2, axis=0)
torch.cat([x, y], dim=1) => mg.concatenate([x, y], axis=1)
np.append(x, y, axis=0) -> mg.concatenate([x, y], axis=0)
x.chunk(2, dim=0) => mg.split(x, 2, axis=0)  # For unequal parts, give the places to cut at, such as [3, 6].
x.split(3, dim=0) -> mg.split(x, range(3, len(x), 3), axis=0)  # It takes the places to cut at, not the sizes.
x.unbind(1) => mg.unstack(x, axis=1)
x.tensor_split(3, dim=0) => mg.array_split(x, 3, axis=0)
x.narrow(0, 1, 2) -> x[1:3]
x.flip(1) -> mg.flip(x, 1)
np.fliplr(x) => x[:, ::-1]
np.flipud(x) => x[::-1]
x.roll(1, 0) -> mg.roll(x, 1, 0)
v.unfold(0, 2, 1) -> v[mg.arange(len(v) - 1)[:, None] + mg.arange(2)]

## Picking and writing
x.masked_fill(mask, 0.0) => mg.where(mask, 0.0, x)
x.masked_fill_(mask, 0.0) -> x = mg.where(mask, 0.0, x)
x.masked_select(mask) => x[mask]
x.where(mask, y) => mg.where(mask, x, y)
x.gather(1, idx) => mg.take_along_axis(x, idx, axis=1)
x.take_along_dim(idx, 1) => mg.take_along_axis(x, idx, axis=1)
x.index_select(0, rows) => x.take(rows, axis=0)
x.{scatter scatter_}(1, idx, 1.0) -> x = x.at[mg.arange(len(x))[:, None], idx].set(1.0)
x.{scatter_add scatter_add_}(1, idx, y[:, :1]) -> x = x.at[mg.arange(len(x))[:, None], idx].add(y[:, :1])
x.{index_add index_add_}(0, rows, y) -> x = x.at[rows].add(y)  # On zeros, this is JAX's segment_sum.
x.scatter_reduce(0, idx.expand(4, 3), y, "amax") -> x.at[idx[:, 0]].max(y)  # There are also add, multiply and min.
x.at[0].get() -> x[0]
x.at[0].subtract(1.0) -> x.at[0].add(-1.0)
x.at[0].mul(2.0) -> x.at[0].multiply(2.0)
x.at[0].divide(2.0) -> x.at[0].multiply(1 / 2.0)
np.argwhere(mask) -> mg.stack(mg.nonzero(mask), axis=1)
np.flatnonzero(mask) -> mg.nonzero(mask.ravel())[0]
x.copy_(y) => x.assign(y)
x.zero_() => x.assign(0)
x.{fill_ fill}(1.0) => x.assign(1.0)
x.add_(y) -> x += y  # For a parameter, do it under mg.no_grad().
x.sub_(y) -> x -= y  # For a parameter, do it under mg.no_grad().
x.mul_(y) -> x *= y  # For a parameter, do it under mg.no_grad().
x.div_(y) -> x /= y  # For a parameter, do it under mg.no_grad().
x.lerp_(y, 0.1) -> x += 0.1 * (y - x)
x.addcmul_(y, y, value=0.1) -> x += 0.1 * y * y
x.addcdiv_(y, p, value=0.1) -> x += 0.1 * y / p
a.fill_diagonal_(0.0) -> a = mg.where(mg.eye(len(a), dtype="bool"), 0.0, a)
x.clamp_(-1, 1) -> x.assign(x.clip(-1, 1))
x.{exp relu sigmoid tanh abs}_() -> x = x.{}()
x.unsqueeze_(0) -> x = x[None]
x.squeeze_() -> x = x.squeeze()

## Arithmetic
x.add(y) -> x + y
x.sub(y) -> x - y
x.{mul multiply}(y) => x * y
x.{div divide true_divide}(y) => x / y
x.neg() => -x
x.pow(2) => x**2
x.remainder(2) => x % 2
np.mod(x, 2) -> x % 2
p.rsqrt() => p**-0.5
np.{absolute fabs}(x) => abs(x)
np.{around rint}(x) -> mg.round(x)
np.{deg2rad radians}(x) => x * (mg.pi / 180)
x.clamp(0, 1) => x.clip(0, 1)  # It also takes min= or max= alone.
x.clamp_min(0) => x.clip(min=0)
x.clamp_max(0) => x.clip(max=0)
x.lerp(y, 0.1) => x + 0.1 * (y - x)
p.{log2 log10 tan sinh cosh asin acos atan reciprocal trunc erfc erfinv lgamma digamma}() -> mg.{}(p)
x.{isnan isinf isfinite nan_to_num tril triu diag diff count_nonzero unique}() -> mg.{}(x)
x.{maximum minimum atan2}(y) -> mg.{}(x, y)
x.eq(y) => x == y
x.equal(y) -> x.shape == y.shape and bool((x == y).all())
x.ne(y) => x != y
x.gt(y) => x > y
x.ge(y) => x >= y
x.lt(y) => x < y
x.le(y) => x <= y
mask.logical_not() => ~mask
mask.{logical_and logical_or logical_xor}(x > y) -> mg.{}(mask, x > y)
x.allclose(y) -> mg.allclose(x, y)
np.array_equal(x, y) -> x.shape == y.shape and bool((x == y).all())
np.isclose(x, y) => abs(x - y) <= 1e-8 + 1e-5 * abs(y)  # For finite values.
x.{softmax log_softmax}(dim=1) => F.{}(x, axis=1)
p.logit() => mg.log(p) - mg.log1p(-p)
torch.special.{erf erfc erfinv digamma expm1 log1p}(p) => mg.{}(p)

## Reductions and order
x.amax(1) => x.max(1)
x.amin(1) => x.min(1)
x.max(1).values -> x.max(1)  # max, min and sort give the values alone.
x.max(1).indices -> x.argmax(1)  # For min and sort, use argmin and argsort.
x.sort(1) -> mg.sort(x, 1), mg.argsort(x, 1)  # A tensor is never sorted in place.
x.topk(2, dim=1) -> mg.top_k(x, 2, axis=1)
v.median() -> mg.median(v)  # For an even count it averages the middle two, where PyTorch takes the lower.
x.quantile(0.9) -> mg.quantile(x, 0.9)
np.percentile(x, 90) -> mg.quantile(x, 0.9)
x.logsumexp(1) -> mg.logsumexp(x, 1)
torch.corrcoef(x) -> mg.cov((x - x.mean(1, keepdims=True)) / x.std(1, ddof=1, keepdims=True))
x.nanmean() -> mg.nanmean(x)
rows.unique_consecutive() -> mg.concatenate([rows[:1], rows[1:][rows[1:] != rows[:-1]]])
torch.stft(v, 2, 1, 2, v[:2], False, return_complex=True) -> mg.fft.rfft(mg.stack([v[:2], v[1:]]) * v[:2]).T
  # Stack the overlapping frames, multiply them by the window, and transform each one.
rows.bincount() -> mg.bincount(rows)
np.nansum(x) => mg.where(mg.isnan(x), 0, x).sum()
np.ptp(x) -> x.max() - x.min()
x.norm(dim=1) -> mg.linalg.norm(x, axis=1)
torch.bucketize(x, v) -> mg.searchsorted(v, x)
np.digitize(x, v) -> mg.searchsorted(v, x, side="right")

## Matrices
x.{matmul mm}(a) => x @ a
x.mv(v) => x @ v
torch.spmm(x, a) => x @ a  # There are no sparse tensors.
torch.sparse.mm(x, a) => x @ a  # There are no sparse tensors.
z.bmm(z.mT) => z @ z.mT
torch.addmm(v, x, a) => v + x @ a
np.{inner vdot}(v, v) -> v @ v
v.ger(v[:2]) => mg.outer(v, v[:2])
v.outer(v) -> mg.outer(v, v)
x.diag_embed() => x[..., None] * mg.eye(x.shape[-1])
a.inverse() => mg.linalg.inv(a)
a.pinverse() => mg.linalg.pinv(a)
a.cholesky() => mg.linalg.cholesky(a)
a.det() => mg.linalg.det(a)
a.logdet() => mg.linalg.slogdet(a)[1]
a.slogdet() => mg.linalg.slogdet(a)
a.matrix_exp() => mg.linalg.matrix_exp(a)
torch.cholesky_solve(y.T, a.tril()) -> mg.linalg.solve(mg.tril(a) @ mg.tril(a).T, y.T)
torch.cdist(x, y) -> mg.linalg.norm(x[:, None] - y, axis=-1)

## SciPy
scipy.special.{erf erfc erfinv logsumexp log1p expm1 exp2}(p) -> mg.{}(p)
scipy.special.expit(x) -> mg.sigmoid(x)
scipy.special.log_expit(x) -> F.logsigmoid(x)
scipy.special.logit(p) -> mg.log(p) - mg.log1p(-p)
scipy.special.gammaln(p) -> mg.lgamma(p)
scipy.special.psi(p) -> mg.digamma(p)
scipy.special.{softmax log_softmax}(x, axis=1) -> F.{}(x, axis=1)
scipy.special.ndtr(x) -> mg.erfc(-x / 2**0.5) / 2
scipy.stats.norm.cdf(x) -> mg.erfc(-x / 2**0.5) / 2
scipy.linalg.{inv det pinv}(a) -> mg.linalg.{}(a)
scipy.linalg.solve(a, v) -> mg.linalg.solve(a, v)
scipy.linalg.cholesky(a, lower=True) -> mg.linalg.cholesky(a)
scipy.linalg.expm(a) -> mg.linalg.matrix_exp(a)
scipy.linalg.solve_triangular(a, v) -> mg.linalg.solve_triangular(a, v, lower=False)
scipy.signal.convolve(v, v) -> mg.convolve(v, v)
jax.scipy.special.logsumexp(x) -> mg.logsumexp(x)

## Random numbers
torch.manual_seed(0) -> mg.seed(0)  # The random numbers differ from PyTorch's.
torch.cuda.manual_seed_all(0) -> mg.seed(0)  # One generator serves every device.
torch.Generator() -> mg.seed(0)  # There is one global generator, so no function takes one as an argument.
np.random.{default_rng RandomState}(0) -> mg.seed(0)  # There is one generator: draw with mg.random's functions.
jax.random.{PRNGKey key}(0) -> mg.seed(0)  # There are no keys: leave them out of each draw.
jax.random.split(key) -> mg.seed(0)  # There are no keys: seed once, and every draw is new.
torch.randn(2, 3) -> mg.random.normal((2, 3))
torch.rand(2, 3) -> mg.random.uniform((2, 3))
torch.randn_like(x) -> mg.random.normal(x.shape)
torch.rand_like(x) -> mg.random.uniform(x.shape)
torch.randint(0, 9, (2, 3)) -> mg.random.integers(0, 9, (2, 3))
torch.randperm(5) => mg.random.permutation(5)
torch.normal(1.0, 2.0, (2, 3)) -> mg.random.normal((2, 3), mean=1.0, std=2.0)
p.bernoulli() => mg.random.bernoulli(p)
p.multinomial(1) -> mg.random.categorical(probs=p)[..., None]
x.normal_(0, 0.02) => nn.init.normal_(x, 0, 0.02)
x.uniform_(-1, 1) => nn.init.uniform_(x, -1, 1)
np.random.randn(2, 3) -> mg.random.normal((2, 3))
np.random.rand(2, 3) -> mg.random.uniform((2, 3))
np.random.standard_normal((2, 3)) -> mg.random.normal((2, 3))
np.random.random((2, 3)) -> mg.random.uniform((2, 3))
np.random.randint(0, 9, (2, 3)) -> mg.random.integers(0, 9, (2, 3))
np.random.exponential(2.0, (2, 3)) -> mg.random.gamma(1.0, (2, 3), scale=2.0)
np.random.shuffle(x) -> x = x[mg.random.permutation(len(x))]

## Arguments of draws
np.random.uniform(-1, 1, (2, 3)) -> mg.random.uniform((2, 3), low=-1, high=1)
np.random.normal(1, 2, (2, 3)) -> mg.random.normal((2, 3), mean=1, std=2)
np.random.normal(loc=1, scale=2, size=(2, 3)) -> mg.random.normal((2, 3), mean=1, std=2)
np.random.uniform(size=(2, 3)) -> mg.random.uniform(shape=(2, 3))
np.random.choice(5, size=(2, 3)) -> mg.random.choice(5, shape=(2, 3))
np.random.poisson(2.0, size=(2, 3)) -> mg.random.poisson(2.0, shape=(2, 3))
np.random.beta(1.0, 2.0, size=(2, 3)) -> mg.random.beta(1.0, 2.0, shape=(2, 3))
np.random.gamma(2.0, 3.0, (2, 3)) -> mg.random.gamma(2.0, (2, 3), scale=3.0)
np.random.permutation(x) -> x[mg.random.permutation(len(x))]
np.random.integers(9, size=(2, 3)) -> mg.random.integers(0, 9, (2, 3))
jax.random.normal(key, (2, 3)) -> mg.random.normal((2, 3))
jax.random.uniform(key, (2, 3), minval=-1, maxval=1) -> mg.random.uniform((2, 3), low=-1, high=1)
jax.random.categorical(key, x) -> mg.random.categorical(logits=x)

## Distributions
D.categorical.Categorical(p).entropy() -> D.Categorical(p).entropy()  # Import it from minigrad.distributions.
D.normal.Normal(x, p).entropy() -> D.Normal(x, p).entropy()  # Import it from minigrad.distributions.
D.Cauchy(0.0, 2.0).log_prob(x) -> D.StudentT(1.0, 0.0, 2.0).log_prob(x)
D.HalfCauchy(2.0).log_prob(p) -> D.StudentT(1.0, 0.0, 2.0).log_prob(p) + mg.log(2.0)  # For values of 0 or more.
D.HalfNormal(2.0).log_prob(p) -> D.Normal(0.0, 2.0).log_prob(p) + mg.log(2.0)  # For values of 0 or more.
D.TransformedDistribution(D.Normal(x, 1), D.ExpTransform()).log_prob(p) -> D.Normal(x, 1).log_prob(p.log()) - p.log()
  # Invert the transform yourself, and subtract the logarithm of its slope.

## Modules
model.cuda() => model.to("cuda")
model.cpu() => model.to("cpu")
model.double() => model.astype("float64")
model.float() => model.astype("float32")
model.{half bfloat16}() -> model.astype("float32")  # There is no half precision.
model.device -> next(model.parameters()).device
model.requires_grad_(False) -> model.freeze()  # For True, call model.unfreeze().
model.register_parameter("gain", nn.Parameter(v)) -> model.gain = nn.Parameter(v)
model.get_submodule("") => dict(model.named_modules())[""]
model.get_parameter("bias") => dict(model.named_parameters())["bias"]
model.register_full_backward_hook(f) -> loss.backward(keep=[h])[h]  # Here h is the layer's output.
model.reset_parameters() -> model.copy_from(nn.Linear(3, 2))  # Copy from a new layer with the same arguments.
model.summary() -> mg.summary(model, x)
model.flatten_parameters() -> model  # Leave it out: a recurrent layer needs no such step.
torch.save(model.state_dict(), path) -> model.save_weights(path)  # For a whole run, use mg.save_checkpoint.
torch.load(path) -> model.load_weights(path)  # It reads safetensors, never a pickle. See also mg.load_checkpoint.
torch.compile(f)(x) -> mg.jit(f)(x)  # Compile the whole step, with its backward pass and its update.
torch.utils.checkpoint.checkpoint(f, w, use_reentrant=False) -> mg.remat(f)(w)
nn.DataParallel(model) -> mg.parallel.Replicas(model, ["cpu:0", "cpu:1"])
nn.LazyLinear(2) -> nn.Linear(3, 2)  # Give the input's size: there are no lazy layers.
nn.LazyConv2d(8, 3) -> nn.Conv2d(3, 8, 3)  # Give the input's channels: there are no lazy layers.
nn.Buffer(v) -> model.register_buffer("name", v)
nn.ZeroPad2d(1)(images) -> F.pad(images, (1, 1, 1, 1))
nn.ReflectionPad2d(1)(images) -> F.pad(images, (1, 1, 1, 1), "reflect")
nn.UpsamplingNearest2d(scale_factor=2)(images) -> nn.Upsample(scale_factor=2)(images)
nn.CosineSimilarity()(x, y) -> F.cosine_similarity(x, y)
nn.LogSigmoid()(x) -> F.logsigmoid(x)
nn.Mish()(x) -> x * F.softplus(x).tanh()
F.mish(x) => x * F.softplus(x).tanh()
F.hardtanh(x) => x.clip(-1, 1)
F.hardsigmoid(x) => F.relu6(x + 3) / 6
F.softsign(x) => x / (1 + abs(x))
F.pairwise_distance(x, y) => mg.linalg.norm(x - y + 1e-6, axis=-1)
jax.nn.{relu sigmoid tanh softmax log_softmax softplus silu elu leaky_relu}(x) -> F.{}(x)
jax.nn.gelu(x) -> F.gelu(x, approximate="tanh")
jax.nn.swish(x) -> F.silu(x)
jax.nn.log_sigmoid(x) -> F.logsigmoid(x)
jax.nn.logsumexp(x) -> mg.logsumexp(x)
jax.nn.one_hot(rows, 4) -> F.one_hot(rows, 4).astype("float32")
nn.utils.parametrizations.{spectral_norm weight_norm}(model) -> nn.utils.{}(model)
nn.utils.parameters_to_vector(model.parameters()) -> mg.concatenate([w.ravel() for w in model.parameters()])
nn.utils.rnn.pad_sequence([x, y[:2]], batch_first=True) -> mg.data.pad_sequence([x, y[:2]])
nn.utils.rnn.pack_padded_sequence(z, [2, 2, 1]) -> nn.GRU(4, 8)(z, lengths=[2, 2, 1])  # Nothing is packed.
nn.init.eye_(a) => a.assign(mg.eye(*a.shape))

## Optimizers
opt.param_groups[0]["lr"] -> opt.lr  # If that is a schedule, opt.last_lr is the rate of the latest step.
opt.param_groups[0]["lr"] = 0.01 -> opt.lr = 0.01
opt.param_groups[0]["weight_decay"] -> opt.config.weight_decay
opt.add_param_group({"params": w, "lr": 1e-4}) -> opt.add_group("*bias", lr_scale=0.1)
  # It selects by path among the parameters that the optimizer already has, and scales their rate.
opt.defaults -> opt.config
opt.state -> opt.state_dict()
adaptor.lr = 0.01 -> adaptor.step(0.01, model, grads)  # An optimizer from config.init() gets its rate at each step.
adaptor.param_groups[0]["lr"] -> adaptor.last_lr  # To change the rate, pass another one to step.
adaptor.state -> adaptor.state_dict(model)
config.step(lr, model, grads) -> opt = config.init(); opt.step(lr, model, grads)  # A config holds no state.
optim.Optimizer -> optim.OptimizerConfig  # Subclass it to write your own update rule.
optim.swa_utils.AveragedModel(model) -> optim.ExponentialMovingAverage(model)  # Recent weights count for more.
nn.utils.clip_grad_norm_(w, 1.0) -> opt.with_grad_clipping(optim.GradientClippingConfig.global_norm(1.0))
  # Call it once, before training. A config takes the same value as grad_clipping=.
nn.utils.clip_grad_value_(w, 1.0) -> opt.with_grad_clipping(optim.GradientClippingConfig.value(1.0))
  # Call it once, before training. A config takes the same value as grad_clipping=.

## Schedules
scheduler.step() -> opt.lr = scheduler
  # Once is enough: the optimizer counts its steps. To count epochs, start each with `opt.lr = scheduler(epoch)`.
scheduler.get_last_lr() -> [scheduler(opt.step_count)]  # The rate of the latest step is opt.last_lr.
optim.lr_scheduler.StepLR(opt, 3, 0.5) -> opt.lr = optim.schedules.step(lr, 3, 0.5)
  # Every schedule counts the optimizer's steps, not epochs.
optim.lr_scheduler.MultiStepLR(opt, [3, 6], 0.5) -> opt.lr = optim.schedules.multi_step(lr, [3, 6], 0.5)
optim.lr_scheduler.ExponentialLR(opt, 0.9) -> opt.lr = optim.schedules.exponential(lr, 0.9)
optim.lr_scheduler.LinearLR(opt, 0.1, 1.0, 5) -> opt.lr = optim.schedules.linear(0.1 * lr, lr, 5)
optim.lr_scheduler.CosineAnnealingLR(opt, 100) -> opt.lr = optim.schedules.cosine(lr, 100)
optim.lr_scheduler.CosineAnnealingWarmRestarts(opt, 3, 2) -> opt.lr = optim.schedules.cosine_restarts(lr, 3, 2)
optim.lr_scheduler.OneCycleLR(opt, lr, 100, cycle_momentum=False) -> opt.lr = optim.schedules.one_cycle(lr, 100)
  # The momentum stays fixed, where PyTorch by default cycles it too.
optim.lr_scheduler.LambdaLR(opt, lambda step: 0.9**step) -> opt.lr = lambda step: lr * 0.9**step
optim.lr_scheduler.ReduceLROnPlateau(opt, patience=2) -> opt.lr = optim.schedules.reduce_on_plateau(lr, patience=2)
  # Report the metric with opt.lr.step(metric).

## Data
torch.utils.data.DataLoader(dataset, batch_size=2) -> mg.data.DataLoader(dataset, batch_size=2)
torch.utils.data.TensorDataset(x, y) -> mg.data.TensorDataset(x, y)
torch.utils.data.Dataset -> mg.data.Dataset
torch.utils.data.random_split(dataset, [3, 1]) -> mg.data.random_split(dataset, [3, 1])
data.IterableDataset -> mg.data.Dataset  # Any iterable will do, with no base class.
data.SubsetRandomSampler([0, 2]) -> mg.data.DataLoader(mg.data.Subset(dataset, [0, 2]), batch_size=2, shuffle=True)
data.RandomSampler(dataset) -> mg.data.DataLoader(dataset, batch_size=2, shuffle=True)

## Loops and trees
jax.lax.scan(lambda c, x: (c + x, c), v, x) -> mg.scan(lambda c, x: (c + x, c), v, x)
jax.lax.fori_loop(0, 3, lambda i, x: 2 * x, x) -> mg.fori_loop(0, 3, lambda i, x: 2 * x, x)
jax.lax.while_loop(lambda n: n < 9, lambda n: 2 * n, 1) -> mg.while_loop(lambda n: n < 9, lambda n: 2 * n, 1)
jax.lax.cond(True, f, abs, x) -> mg.cond(True, f, abs, x)
jax.lax.dynamic_slice(v, [1], [2]) -> mg.dynamic_slice(v, [1], [2])
jax.lax.top_k(x, 2) -> mg.top_k(x, 2)
jax.tree_util.tree_map(f, [x, y]) -> mg.tree.map(f, [x, y])
jax.tree_util.tree_leaves([x, y]) -> mg.tree.leaves([x, y])
jax.tree.structure([x, y]) -> mg.tree.flatten([x, y])[1]
jax.tree.reduce(max, [1, 2]) -> max(mg.tree.leaves([1, 2]))

## Keywords
x.sum(dim=1) -> x.sum(axis=1)
x.sum(1, keepdim=True) -> x.sum(1, keepdims=True)
torch.flip(x, dims=[0]) -> mg.flip(x, axis=[0])
torch.tensordot(x, a, dims=1) -> mg.tensordot(x, a, axes=1)
torch.roll(v, shifts=1) -> mg.roll(v, shift=1)
torch.zeros(size=(2, 3)) -> mg.zeros(shape=(2, 3))
z.diagonal(dim1=2) -> z.diagonal(axis1=2)
z.diagonal(dim2=2) -> z.diagonal(axis2=2)
torch.{tril triu}(x, diagonal=1) -> mg.{}(x, k=1)
torch.linspace(0, 1, steps=5) -> mg.linspace(0, 1, num=5)
torch.vmap(f, in_dims=1)(x) -> mg.vmap(f, in_axes=1)(x)
torch.vmap(f, out_dims=1)(x) -> mg.vmap(f, out_axes=1)(x)
nn.Flatten(start_dim=0)(z) -> nn.Flatten(start_axis=0)(z)
nn.Flatten(0, end_dim=1)(z) -> nn.Flatten(0, end_axis=1)(z)
optim.{Adam AdamW Adamax NAdam RAdam RMSProp Adagrad Adadelta}Config(eps=1e-6) -> optim.{}Config(epsilon=1e-6)
optim.{Adam AdamW RMSprop}(model, epsilon=1e-6) -> optim.{}(model, eps=1e-6)

## Other arguments
x.{sum mean}(1, True) -> x.{}(1, keepdims=True)
x.{std var}(unbiased=True) -> x.{}(ddof=1)  # The default in minigrad is ddof=0.
x.{std var}(unbiased=False) -> x.{}()
torch.max(x, y) -> mg.maximum(x, y)
torch.min(x, y) -> mg.minimum(x, y)
torch.transpose(z, 0, 1) -> mg.swapaxes(z, 0, 1)
z.repeat(2, 1, 1) -> mg.tile(z, (2, 1, 1))
F.{dropout dropout2d}(images, 0.0, inplace=True) -> images = F.{}(images, 0.0)
F.{relu relu6 leaky_relu elu selu silu hardswish}(x, inplace=True) -> x = F.{}(x)
torch.{zeros ones empty}(2, 3) -> mg.{}((2, 3))
x.to(dtype=torch.float64) -> x.astype("float64")  # A module has astype too.
x.to("cpu", torch.float64) -> x.to("cpu").astype("float64")
x.to("cpu", non_blocking=True) -> x.to("cpu")
x.{max min}(dim=1) -> x.{}(axis=1), x.arg{}(axis=1)  # The first gives the values alone, so put no [0] after it.
torch.sort(x, dim=1) -> mg.sort(x, axis=1), mg.argsort(x, axis=1)  # The first gives the values alone.
x.{std var}(dim=1) -> x.{}(axis=1, ddof=1)  # Without ddof it divides by n.
torch.split(x, 3, dim=0) -> mg.split(x, range(3, len(x), 3), axis=0)  # A number alone is the count of pieces.
torch.split(x, [1, 1, 2], dim=0) -> mg.split(x, [1, 2], axis=0)  # It takes the places to cut at, not the sizes.
torch.linalg.solve_triangular(a, a, upper=False) -> mg.linalg.solve_triangular(a, a, lower=True)
optim.{Adam AdamW Adamax NAdam RAdam Lion}Config(betas=(0.9, 0.95)) -> optim.{}Config(beta1=0.9, beta2=0.95)
optim.{SGD Adam AdamW RMSProp Adagrad Lion}Config(lr=0.1) -> optim.{}Config().init().step(0.1, model, grads)
optim.{Adam AdamW SGD}(model.parameters(), fused=True) -> optim.{}(model)  # mg.jit fuses the whole step.
optim.{Adam AdamW SGD RMSprop}(model.parameters(), foreach=True) -> optim.{}(model)  # mg.jit fuses the whole step.
adaptor.step() -> adaptor.step(lr, model, grads)  # Here grads is what loss.backward() returns.
data.DataLoader(dataset, 2) -> mg.data.DataLoader(dataset, batch_size=2)
data.DataLoader(dataset, batch_size=2, num_workers=0) -> mg.data.DataLoader(dataset, batch_size=2)  # No workers.
data.DataLoader(dataset, batch_size=2, pin_memory=False) -> mg.data.DataLoader(dataset, batch_size=2, device="cpu")
data.random_split(dataset, [3, 1], generator=None) -> mg.seed(0); mg.data.random_split(dataset, [3, 1])
data.pad_sequence([x, y], batch_first=True) -> mg.data.pad_sequence([x, y])  # The batch always comes first.

## Inside a module's forward
x.size(0) -> x.shape[0]  # x.size is the number of elements.
x.size() -> x.shape

## Same name, different meaning
z.transpose(1, 2) -> z.swapaxes(1, 2)
z.flatten(1) -> z.reshape(len(z), -1)
images.flatten(2) -> images.reshape(*images.shape[:2], -1)
x.to(y) -> x.to(y.device).astype(y.dtype)
x.to(torch.float64) -> x.astype("float64")
optim.SGD([{"params": w, "lr": 0.01}], 0.1) -> optim.SGD(model, 0.1).add_group("*bias", lr_scale=0.1)
model.to(torch.float64) -> model.astype("float64")
"""
