"""Rules for making tensors, drawing random numbers, and changing dtypes and devices."""

from __future__ import annotations

import libcst as cst

from minigrad.porting.rewriter import calls
from minigrad.porting.rewriter.calls import rule
from minigrad.porting.rewriter.program import CannotPort, Program, Site
from minigrad.porting.rewriter.rules.shapes import Code, as_shape
from minigrad.porting.rewriter.syntax import Expression, argument, elements, literal, map_children, method_name, text
from minigrad.porting.rewriter.values import Gradient, Kind, Mark, element_of

# PyTorch's old classes of tensor serve both as constructors and as dtypes.
TENSOR_CLASSES = {"FloatTensor": "float32", "DoubleTensor": "float64", "LongTensor": "int64", "IntTensor": "int32"}
TENSOR_CLASSES |= {"ShortTensor": "int16", "ByteTensor": "uint8", "BoolTensor": "bool", "CharTensor": "int8"}
_DTYPES = {"float", "double", "half", "bfloat16", "float16", "long", "int", "short", *TENSOR_CLASSES.values()}
_ONE_NUMBER = "PyTorch reads each tensor in a list as one number."
_OPTIONS = "dtype=dtype, device=device, requires_grad=requires_grad"


def _options(given: dict[str, Code], **defaults: Code) -> dict[str, Code]:
    """Return the fillings for `_OPTIONS`, from the keywords of a call that makes a tensor."""
    options = dict.fromkeys(["dtype", "device", "requires_grad"]) | defaults
    for keyword in given.keys() - options.keys():
        raise CannotPort(f"minigrad's tensors are made with no {keyword}=. Leave it out, and assign the result.")
    return options | given


@rule("torch.zeros torch.ones torch.empty torch.rand torch.randn", "The shape is one argument, as in NumPy.")
def filled(site: Site, *sizes: Code, size: Code = None, **options: Code) -> Expression:
    function = {"rand": "random.uniform", "randn": "random.normal"}.get(site.name, site.name)
    return site.code(f"mg.{function}(shape, {_OPTIONS})", shape=size or as_shape(site, sizes), **_options(options))


@rule("torch.rand_like torch.randn_like", "The draws are in mg.random.")
def drawn_like(site: Site, input: Code, **options: Code) -> Expression:
    function = "uniform" if site.name == "rand_like" else "normal"
    holes = _options(options)
    dtype = "dtype" if holes["dtype"] else "x.dtype"
    device = "device" if holes["device"] else "x.device"
    template = f"mg.random.{function}(x.shape, dtype={dtype}, device={device}, requires_grad=requires_grad)"
    return site.code(template, x=input, **holes)


@rule("torch.new_zeros torch.new_ones torch.new_empty", "The dtype and the device are passed as arguments.")
def filled_like(site: Site, input: Code, *sizes: Code, size: Code = None, **options: Code) -> Expression:
    holes = _options(options)
    dtype = "dtype" if holes["dtype"] else "x.dtype"
    device = "device" if holes["device"] else "x.device"
    template = f"mg.{site.name.removeprefix('new_')}(shape, {dtype}, {device}, requires_grad=requires_grad)"
    return site.code(template, x=input, shape=size or as_shape(site, sizes), **holes)


@rule("torch.new", "The dtype and the device are passed as arguments.")
def new(site: Site, input: Code, *sizes: Code) -> Expression:
    if _are_sizes(site, sizes):
        return site.code("mg.empty(shape, x.dtype, x.device)", x=input, shape=as_shape(site, sizes))
    return site.code("mg.tensor(data, x.dtype, x.device)", x=input, data=sizes[0] if sizes else "[]")


@rule("torch.arange", "")
def arange(site: Site, *bounds: Code, start: Code = None, end: Code = None, **options: Code) -> Expression | None:
    if end is None:
        return None
    args = [argument(part) for part in (start, *bounds, end) if part]
    return calls.without_a_rule(site, args + [argument(value, keyword) for keyword, value in options.items()])


@rule("torch.logspace", "A power of linspace does this.")
def logspace(site: Site, start: Code, end: Code, steps: Code, base: Code = None) -> Expression:
    return site.code("base ** mg.linspace(start, end, steps)", base=base or 10, start=start, end=end, steps=steps)


@rule("torch.randint", "The draws are in mg.random.")
def randint(site: Site, *args: Code, low: Code = None, high: Code = None, size: Code = None, **options: Code) -> Code:
    *bounds, shape = [part for part in (low, *args[:2], high, *args[2:], size) if part]
    template = f"mg.random.integers(low, high, shape, {_OPTIONS})"
    low = bounds[0] if len(bounds) > 1 else 0
    return site.code(template, low=low, high=bounds[-1], shape=shape, **_options(options))


@rule("torch.normal", "The draws are in mg.random.")
def normal(site: Site, mean: Code = None, std: Code = None, size: Code = None, **options: Code) -> Expression:
    holes = _options(options) | {"mean": mean or "0.0", "std": std or "1.0"}
    if size:
        return site.code(f"mg.random.normal(size, mean=mean, std=std, {_OPTIONS})", size=size, **holes)
    # PyTorch's draw has the shape of its arguments, and passes no gradient to them.
    return site.code("D.Normal(mean, std).sample()", **holes)


@rule("torch.multinomial", "The draws are in mg.random.")
def multinomial(site: Site, input: Code, num_samples: Code, replacement: Code = None) -> Expression:
    if literal(num_samples) == 1:
        return site.code("mg.random.categorical(probs=p)[..., None]", p=input)
    if literal(replacement) is True:
        draws = "mg.random.categorical(probs=p[..., None, :], shape=(*p.shape[:-1], count))"
        return site.code(draws, p=input, count=num_samples)
    template = "mg.random.choice(len(p), count, replace=replace, p=p)"  # It raises for a matrix of weights.
    return site.code(template, p=input, count=num_samples, replace=replacement or "False")


def _as_numbers(site: Site, data: Code) -> Code:
    """Turn a list of tensors into a list of numbers, as PyTorch does. minigrad would keep their axes."""
    value = site.value(data)
    if isinstance(data, (cst.List, cst.Tuple)) and elements(data):
        return map_children(data, lambda part: map_children(part, lambda inner: _as_number(site, inner)))
    if value.kind not in (Kind.LIST, Kind.TUPLE) or element_of(value).kind is not Kind.TENSOR:
        return data
    site.explain(_ONE_NUMBER)
    number = site.program.free_name("number")
    tensor = f"mg.asarray({number})" if Mark.OR_NUMBER in element_of(value).marks else number
    return site.code(f"[{tensor}.item() for {number} in data]", data=data)


def _as_number(site: Site, element: Code) -> Code:
    if site.kind(element) is not Kind.TENSOR:
        return _as_numbers(site, element)
    site.explain(_ONE_NUMBER)
    return site.code("mg.asarray(x).item()" if Mark.OR_NUMBER in site.value(element).marks else "x.item()", x=element)


@rule("torch.tensor", "")
def tensor(site: Site, data: Code, **options: Code) -> Expression:
    args = [argument(value, keyword) for keyword, value in options.items()]
    numbers = _as_numbers(site, data)
    return calls.without_a_rule(site, calls.arguments_of(site) if numbers is data else [argument(numbers), *args])


def changes_the_default_dtype(program: Program) -> bool:
    return bool(program.facts.calls_of("torch.set_default_dtype"))


def _are_sizes(site: Site, args: tuple[Code, ...]) -> bool:
    """Return whether the arguments of a call such as `torch.Tensor(...)` are sizes, rather than data."""
    if len(args) != 1:
        return bool(args)
    if isinstance(args[0], cst.StarredElement) or site.kind(args[0]) in (Kind.NUMBER, Kind.SHAPE):
        return True
    # A tensor that is made from a size holds rubbish, so the program must be about to fill it.
    is_filled = method_name(site.facts.call_on(site.original)) in ("zero_", "fill_", "normal_", "uniform_")
    outer = site.facts.parents[site.parent]
    is_parameter = isinstance(outer, cst.Call) and site.facts.path(outer.func) == "torch.nn.Parameter"
    if site.value(args[0]).is_unknown and is_parameter:
        site.warn(f"{site.quoted(args[0])} was taken for a size. If it holds values, write mg.tensor(it, dtype).")
    return site.value(args[0]).is_unknown and (is_filled or is_parameter)


@rule(
    " ".join(f"torch.{name}" for name in ["Tensor", *TENSOR_CLASSES]),
    "mg.tensor makes a tensor from data, and mg.empty makes one from a shape.",
)
def tensor_class(site: Site, *args: Code, device: Code = None) -> Expression:
    default = site.code("mg.get_default_dtype()") if site.program.study(changes_the_default_dtype) else '"float32"'
    dtype = default if site.name == "Tensor" else f'"{TENSOR_CLASSES[site.name]}"'
    if _are_sizes(site, args):
        template = "mg.empty(shape, dtype, device=device)"
        return site.code(template, shape=as_shape(site, args), dtype=None if dtype == default else dtype, device=device)
    if args and site.kind(args[0]) is Kind.TENSOR:
        return site.code("x.astype(dtype)", x=args[0], dtype=dtype)
    data = _as_numbers(site, args[0]) if args else "[]"
    return site.code("mg.tensor(data, dtype, device=device)", data=data, dtype=dtype, device=device)


@rule("torch.autograd.Variable", "Any tensor can need a gradient, so there is no Variable.")
def variable(site: Site, data: Code, requires_grad: Code = None, volatile: Code = None) -> Expression:
    if requires_grad and literal(requires_grad) is not False:
        return site.code("mg.tensor(x, requires_grad=flag)", x=data, flag=requires_grad)
    # A Variable is cut off from the tape of the tensor that it is made from.
    return data if site.value(data).gradient is Gradient.NO else site.code("x.detach()", x=data)


def _is_dtype(site: Site, code: Code) -> bool:
    value = site.value(code)
    if value.kind is Kind.IMPORTED:
        return value.name.rpartition(".")[2] in {*_DTYPES, *TENSOR_CLASSES}
    return value.kind is Kind.DTYPE or (value.is_unknown and text(code).lower().endswith("dtype"))


@rule("torch.to model.to", "to only moves to a device, and astype changes the dtype.")
def to(site: Site, input: Code, *args: Code, device: Code = None, dtype: Code = None) -> Expression:
    if args and site.kind(args[0]) is Kind.TENSOR:
        return site.code("x.to(other.device).astype(other.dtype)", x=input, other=args[0])
    for arg in args:
        if _is_dtype(site, arg) or (device and not isinstance(literal(arg), bool)):
            dtype = arg
        elif not isinstance(literal(arg), bool):  # A bool is `non_blocking`.
            device = arg
    if dtype is None and len(site.node.args) == 1 and device:
        return site.node
    moved = site.code("x.to(device)", x=input, device=device) if device else input
    return site.code("x.astype(dtype)", x=moved, dtype=dtype) if dtype else moved


@rule("torch.type", "astype changes the dtype.")
def type_of(site: Site, input: Code, dtype: Code = None) -> Expression:
    if dtype is None:
        return site.code("x.dtype", x=input)
    name = literal(dtype)
    if isinstance(name, str):
        dtype = f'"{TENSOR_CLASSES.get(name.rpartition(".")[2], name)}"'
    return site.code("x.astype(dtype)", x=input, dtype=dtype)


@rule("torch.cpu", "numpy(), item() and tolist() work on any device.")
def cpu(site: Site, input: Code) -> Expression | None:
    following = site.facts.call_on(site.original)
    if method_name(following) == "detach":
        following = site.facts.call_on(following or site.original)
    return input if method_name(following) in ("numpy", "item", "tolist") else None


@rule("torch.cuda model.cuda", "to moves to any device.")
def cuda(site: Site, input: Code, device: Code = None) -> Expression | None:
    if device is None:
        return None
    template = 'x.to("cuda:" + str(device))' if site.kind(device) is Kind.NUMBER else "x.to(device)"
    return site.code(template, x=input, device=device)


@rule("torch.device", "A device is given by its name.")
def device(site: Site, type: Code, index: Code = None) -> Expression:
    return site.code('kind + ":" + str(index)', kind=type, index=index) if index else type


@rule("torch.backends.mps.is_available torch.backends.mps.is_built torch.mps.is_available", "There is no MPS device.")
def has_mps(site: Site) -> Expression:
    return site.code("False")


@rule("torch.accelerator.current_accelerator", "The only kind of accelerator is CUDA.")
def accelerator(site: Site, check_available: Code = None) -> Expression:
    return site.code("mg.devices()[-1]")


_SWITCHES = "cuda.manual_seed cuda.manual_seed_all cuda.empty_cache cuda.synchronize mps.manual_seed set_num_threads"
_SWITCHES += " use_deterministic_algorithms set_float32_matmul_precision set_printoptions"


@rule(" ".join(f"torch.{name}" for name in _SWITCHES.split()), "minigrad has no such switch, and needs none.")
def switch(site: Site, *args: Code, **kwargs: Code) -> Expression:
    return site.remove()


@rule("torch.manual_seed", "One seed serves every device. The random numbers differ from PyTorch's.")
def manual_seed(site: Site, seed: Code) -> Expression:
    return site.code("mg.seed(seed)", seed=seed)


@rule("torch.Generator", "There is one generator, so no function takes one as an argument.")
def generator(site: Site, device: Code = None) -> Expression:
    return site.code("None")


@rule("torch.float torch.double", "")
def cast(site: Site, input: Code) -> Expression | None:
    if Mark.LEAF not in site.value(input).marks:
        return None
    site.explain("With copy=False, a tensor that has this dtype already stays the same leaf.")
    return site.code("x.astype(dtype, copy=False)", x=input, dtype='"float32"' if site.name == "float" else '"float64"')


@rule("torch.sparse_coo_tensor torch.sparse.FloatTensor", "There are no sparse tensors, so this one is dense.")
def sparse(site: Site, indices: Code, values: Code, size: Code) -> Expression:
    template = "mg.zeros(size, mg.asarray(values).dtype).at[tuple(mg.asarray(indices))].add(values)"
    return site.code(template, indices=indices, values=values, size=size)
