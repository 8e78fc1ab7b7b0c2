"""What the functions and methods of PyTorch, NumPy, pandas and Python return, for `inference.py`."""

from __future__ import annotations

from typing import NamedTuple

import libcst as cst

from minigrad.porting.rewriter import names
from minigrad.porting.rewriter.syntax import literal
from minigrad.porting.rewriter.values import (
    ARRAY,
    DATA,
    NONE,
    NUMBER,
    OTHER,
    PENDING,
    RESULT,
    TENSOR,
    TEXT,
    UNKNOWN,
    Gradient,
    Kind,
    Mark,
    Value,
    container,
    element_of,
    gradient_of,
    join,
    join_all,
    list_of,
    origins_in,
    tuple_of,
)


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# A value of unknown kind is taken for a tensor if one of these methods is called on it, since arrays, data frames and
# Python's own types lack them.
ONLY_TENSORS_HAVE = _words(
    "unsqueeze permute contiguous view_as reshape_as expand expand_as type_as masked_fill masked_select gather scatter "
    "scatter_add index_select index_add repeat_interleave numel nelement dim ndimension detach long byte bool int topk "
    "clamp clamp_min clamp_max softmax log_softmax logsumexp matmul mm bmm mv t chunk unbind unflatten narrow movedim "
    "new_zeros new_ones new_full new_tensor new_empty rsqrt amax amin multinomial retain_grad backward sigmoid tanh "
    "relu tril triu numpy"
)
_IN_PLACE_ONLY = _words("add sub mul div zero fill copy normal uniform squeeze transpose addcmul addcdiv lerp pow exp")
ONLY_TENSORS_HAVE |= {f"{name}_" for name in ONLY_TENSORS_HAVE | _IN_PLACE_ONLY}
ONLY_MODULES_HAVE = _words("parameters named_parameters named_modules named_children register_forward_hook")
# Tensors and modules both have these methods, which return the same kind of thing.
CASTS = _words("to cpu cuda float double half bfloat16 type requires_grad_")
GIVE_PAIRS = _words("max min median sort topk mode kthvalue cummax cummin")
SHUFFLING_SAMPLERS = _words("SubsetRandomSampler RandomSampler")
RECURRENT_LAYERS = _words("RNN GRU LSTM")

_GIVE_NUMBERS = _words("item numel nelement dim ndimension equal allclose is_tensor is_floating_point initial_seed")
_GIVE_LISTS = _words("split chunk unbind tensor_split meshgrid broadcast_tensors std_mean var_mean svd qr eigh slogdet")
_GIVE_DATA = _words(
    "argmax argmin argsort long int bool byte eq ne lt le gt ge nonzero multinomial bernoulli one_hot sample zeros "
    "ones empty full eye arange linspace rand randn randint randperm normal tensor from_numpy zeros_like ones_like "
    "full_like empty_like rand_like randn_like new_zeros new_ones new_full new_empty new_tensor new Variable"
)
_GIVE_OTHER_THINGS = _words("vmap grad grad_and_value jacrev jacfwd hessian calculate_gain get_default_dtype")
GIVE_VIEWS = _words("view reshape view_as t transpose permute squeeze unsqueeze flatten narrow to float contiguous")
_ARRAY_LIBRARIES = ("numpy", "pandas", "scipy", "sklearn")
_PLAIN_LIBRARIES = ("os", "re", "time", "string", "json", "glob", "pathlib", "matplotlib", "PIL", "cv2", "minigrad")


class Arguments(NamedTuple):
    """The values that a call passes, and the call itself."""

    positional: list[Value]
    keywords: dict[str, Value]
    call: cst.Call

    def get(self, position: int, keyword: str = "") -> Value:
        if position < len(self.positional):
            return self.positional[position]
        return self.keywords.get(keyword, NONE)

    def literal(self, keyword: str) -> object:
        """Return the literal that is passed by this keyword: None if there is no such keyword, or `...` if unknown."""
        given = [arg.value for arg in self.call.args if arg.keyword and arg.keyword.value == keyword]
        return literal(given[0]) if given else None


def tensor_operation(name: str, arguments: Arguments) -> Value:
    """Return the result of `torch.name(x, ...)`, or of `x.name(...)` with `x` as the first of the arguments."""
    x, second = arguments.get(0, "input"), arguments.get(1, "dim")
    if name in _GIVE_NUMBERS:
        return NUMBER
    if name == "size":
        return Value(Kind.SHAPE) if second is NONE else NUMBER
    if name == "tolist":
        return list_of(OTHER)
    if name == "numpy":
        return ARRAY.marked(x.marks & Mark.LEAF | Mark.SHARED)
    if name == "detach":
        return DATA.marked(x.marks & (Mark.LEAF | Mark.BYTES) | Mark.SHARED)
    if name == "cpu" or (name in CASTS - {"requires_grad_"} and Mark.LEAF in x.marks):
        return x  # A cast that changes nothing returns the same tensor.
    if name == "flatten" and second is NONE and not arguments.keywords and x.gradient is Gradient.NO:
        return DATA.marked(Mark.SHARED)  # As in NumPy, minigrad's `flatten` copies.
    wants_gradient = arguments.literal("requires_grad") not in (None, False)
    if name == "requires_grad_" or name == "Parameter" or wants_gradient:
        origins = x.origins if name == "requires_grad_" and Mark.LEAF in x.marks else frozenset([arguments.call])
        return RESULT._replace(origins=origins, marks=Mark.LEAF)
    inputs = [*arguments.positional, *arguments.keywords.values()]
    makes_data = name in _GIVE_DATA or name.endswith("Tensor")
    result = Value(Kind.TENSOR, gradient=Gradient.NO if makes_data else gradient_of(inputs))
    if name in GIVE_PAIRS:
        has_axis = second.kind not in (Kind.NONE, Kind.TENSOR) or "axis" in arguments.keywords
        if has_axis or name not in ("max", "min", "median"):
            return UNKNOWN if second.is_unknown and second is not NONE else tuple_of(result, DATA).marked(Mark.PAIR)
    if name in _GIVE_LISTS or (name == "where" and len(inputs) == 1):
        return list_of(result)
    if name in ("byte", "ByteTensor") or any(value.name in ("torch.uint8", "torch.ByteTensor") for value in inputs):
        return result.marked(Mark.BYTES)
    if name in ("from_numpy", "as_tensor") and x.kind is Kind.ARRAY:
        return result.marked(Mark.SHARED)
    if name.lower().endswith("tensor") and (not inputs or x.parts == (PENDING,)):
        return result.marked(Mark.EMPTY)
    if name in GIVE_VIEWS or name.endswith("_"):
        return result.marked(x.marks & (Mark.BORROWED | Mark.SHARED | Mark.BYTES | Mark.EMPTY))
    return result


def _pytorch_result(path: str, arguments: Arguments) -> Value:
    home, _, name = path.rpartition(".")
    here = frozenset([arguments.call])
    first = arguments.get(0)
    if path in ("torch.compile", "torch.nn.DataParallel") or name in ("weight_norm", "spectral_norm"):
        return first
    if home == "torch.nn" and name != "Parameter":
        marks = Mark.IN_PLACE if arguments.literal("inplace") or _is_in_place_by_position(arguments) else Mark.NONE
        layers = element_of(first) if name == "ModuleList" else PENDING
        parts = (layers,) if layers.kind is Kind.MODULE else ()
        if name in ("ParameterList", "ParameterDict"):
            parts = (parameter_of(Value(Kind.MODULE, origins=here)),)
        return Value(Kind.MODULE, name, parts, origins=here, marks=marks)
    if name == "from_pretrained":
        return Value(Kind.MODULE, "Embedding", origins=here)
    if home == "torch.optim":
        return Value(Kind.OPTIMIZER, name, origins=here)
    if home == "torch.optim.lr_scheduler":
        return Value(Kind.SCHEDULER, name, origins=here)
    if home == "torch.distributions" and name[0].isupper():
        return Value(Kind.DISTRIBUTION)
    if home == "torch.utils.data":
        return _data_result(name, arguments)
    if home == "torch.autograd.functional" and arguments.get(1).kind is Kind.TENSOR:
        return TENSOR
    if path == "torch.autograd.grad":
        return list_of(TENSOR)
    if name == "pack_padded_sequence":
        return RESULT._replace(origins=here, marks=Mark.PACKED)
    if name == "pad_packed_sequence":
        return tuple_of(RESULT, DATA)
    simple_kinds = {"torch.device": Kind.DEVICE, "torch.Size": Kind.SHAPE, "torch.load": Kind.LOADED}
    simple_kinds["torch.accelerator.current_accelerator"] = Kind.DEVICE
    if path in simple_kinds:
        return Value(simple_kinds[path], origins=here)
    if name in ("Generator", "GradScaler"):
        return Value(Kind.OTHER, name)
    if name in ("manual_seed", "finfo", "iinfo", "no_grad") or home.startswith("torch.cuda"):
        return OTHER
    has_tensors = home in (
        "torch",
        "torch.nn.functional",
        "torch.linalg",
        "torch.special",
        "torch.nn.init",
        "torch.sparse",
        "torch.fft",
    )
    if name in ("Parameter", "Variable", "pad_sequence") or (has_tensors and name not in _GIVE_OTHER_THINGS):
        return tensor_operation(name, arguments)
    return UNKNOWN


def _is_in_place_by_position(arguments: Arguments) -> bool:
    """Return whether the call is one such as `nn.ReLU(True)` or `nn.LeakyReLU(0.2, True)`."""
    args = arguments.call.args
    return 0 < len(args) <= 2 and not args[-1].keyword and literal(args[-1].value) is True


def _data_result(name: str, arguments: Arguments) -> Value:
    source = arguments.get(0, "dataset")
    if name == "TensorDataset":
        has_star = any(arg.star for arg in arguments.call.args)
        return container(Kind.DATASET, list_of(DATA) if has_star else tuple_of(*[DATA] * len(arguments.positional)))
    if name == "Subset":
        return source
    if name == "random_split":
        return list_of(source)
    if name == "DataLoader":
        # `inference.py` has replaced the data set by a list of its items, and `collate_fn` by what that returns.
        batch = arguments.keywords.get("collate_fn") or _collated(element_of(source))
        draws_a_subset = arguments.keywords.get("sampler", NONE).name in SHUFFLING_SAMPLERS
        loader = container(Kind.LOADER, batch)._replace(origins=frozenset([arguments.call]))
        return loader._replace(name="subset") if draws_a_subset else loader
    return Value(Kind.OTHER, name)


def _collated(item: Value) -> Value:
    """Return the batch that PyTorch's loader makes of such items."""
    if item.kind in (Kind.TENSOR, Kind.ARRAY, Kind.NUMBER):
        return DATA
    if item.kind is Kind.LIST and item.parts[0].kind is Kind.NUMBER:
        return list_of(DATA)._replace(name="transposed")  # It has a tensor for each position in the lists.
    if item.parts:
        # Whatever a part of an item is, in the batch it is a tensor, unless it is a string.
        return item._replace(parts=tuple(DATA if part.is_unknown else _collated(part) for part in item.parts))
    if item.kind is Kind.UNKNOWN:
        return DATA._replace(name="batch")  # It may be a tuple, but then its parts are tensors too.
    return list_of(TEXT)._replace(name="texts") if item.kind is Kind.TEXT else item


def function_result(path: str, arguments: Arguments) -> Value:
    """Return the result of calling an imported or built-in function, given its full name."""
    library, name = path.partition(".")[0], path.rpartition(".")[2]
    first = arguments.get(0)
    if library == "torch":
        return _pytorch_result(path, arguments)
    if path in ("copy.deepcopy", "copy.copy"):
        has_origin = first.kind is Kind.MODULE or Mark.LEAF in first.marks
        copy = first._replace(marks=first.marks & ~(Mark.SHARED | Mark.BORROWED))
        if first.kind is Kind.DICT and path == "copy.deepcopy":
            return container(Kind.DICT, first.parts[0]._replace(marks=Mark.NONE))._replace(name=first.name)
        return copy._replace(origins=frozenset([arguments.call])) if has_origin else copy
    if name == "train_test_split":
        return tuple_of(*[value for value in arguments.positional for _ in range(2)])
    if library in _ARRAY_LIBRARIES:
        # NumPy hands some calls on to the tensor's own method, so the result may be a tensor.
        may_be_tensor = first.kind is Kind.TENSOR and library == "numpy" and name not in ("array", "asarray")
        return UNKNOWN if may_be_tensor else ARRAY
    if library == "einops":
        return first
    if library == "tqdm":
        return list_of(NUMBER) if name == "trange" else first
    if library == "torchvision" and ".datasets." in path:
        return container(Kind.DATASET, tuple_of(TENSOR if "transform" in arguments.keywords else OTHER, NUMBER))
    if library == "torchvision" and ".utils." in path:
        return TENSOR
    if library == "torchvision" and ".models." in path:
        return Value(Kind.MODULE, origins=frozenset([arguments.call]))
    if path == "itertools.chain":
        return list_of(join_all(map(element_of, arguments.positional)))
    if path in ("itertools.cycle", "itertools.islice", "random.sample"):
        return first if first.kind is Kind.LOADER else list_of(element_of(first))
    if path == "collections.deque":
        return list_of(PENDING if first is NONE else element_of(first))
    if library == "math" or path in ("random.random", "random.randint", "random.randrange", "random.uniform"):
        return NUMBER
    if library == "builtins":
        return _builtin_result(name, arguments)
    return OTHER if library in _PLAIN_LIBRARIES else UNKNOWN


def _builtin_result(name: str, arguments: Arguments) -> Value:
    first = arguments.get(0)
    if name in ("len", "int", "float", "bool", "round", "isinstance", "ord"):
        return NUMBER
    if name in ("str", "repr", "input", "chr", "open"):  # Looping over a file, or reading it, gives text.
        return TEXT
    if name == "range":
        return list_of(NUMBER)
    if name == "enumerate":
        return list_of(tuple_of(NUMBER, element_of(first)))
    if name == "zip":
        if any(arg.star for arg in arguments.call.args):
            return tuple_of(*map(list_of, first.parts)) if first.kind is Kind.TUPLE else list_of(list_of(UNKNOWN))
        return list_of(tuple_of(*map(element_of, arguments.positional)))
    if name == "iter" or (name == "tuple" and first.kind in (Kind.TUPLE, Kind.SHAPE)):
        return first
    if name in ("list", "tuple", "set", "sorted", "reversed"):
        return list_of(PENDING if first is NONE else element_of(first))
    if name == "filter":
        return list_of(element_of(arguments.get(1)))
    if name in ("next", "sum", "max", "min"):
        compares_arguments = name in ("max", "min") and len(arguments.positional) > 1
        return join_all(arguments.positional) if compares_arguments else element_of(first)
    return first if name == "abs" else UNKNOWN


def attribute_of(owner: Value, name: str) -> Value:
    """Return an attribute of a value whose class the program does not define."""
    if owner.kind is Kind.IMPORTED:
        return Value(Kind.IMPORTED, names.canonical(f"{owner.name}.{name}"))
    if owner.kind in (Kind.PENDING, Kind.OTHER):
        return owner
    if name == "shape":
        return Value(Kind.SHAPE)
    if owner.kind is Kind.ARRAY:
        return ARRAY
    if name in ("device", "dtype"):
        return Value(
            Kind.DEVICE if name == "device" else Kind.DTYPE, "of a tensor" if owner.kind is Kind.TENSOR else ""
        )
    if name == "param_groups":
        return list_of(Value(Kind.PARAMETER_GROUP, origins=owner.origins))
    if owner.kind is Kind.TENSOR:
        if name == "data":
            return DATA.marked(owner.marks & (Mark.LEAF | Mark.BYTES) | Mark.SHARED)
        if name in ("T", "mT", "real", "imag"):
            return element_of(owner)
        return {"grad": DATA, "ndim": NUMBER}.get(name, UNKNOWN)
    if Mark.PAIR in owner.marks and name in ("values", "indices"):
        return owner.parts[name == "indices"]
    if owner.kind is Kind.DATASET and name == "tensors":
        return list_of(DATA)
    if owner.kind is Kind.MODULE and name.startswith(("weight", "bias", "in_proj_")):
        return parameter_of(owner)
    if owner.kind is Kind.MODULE and name in ("running_mean", "running_var"):
        return DATA
    if owner.kind is Kind.MODULE and name.endswith(("_features", "_channels", "_size", "_dim", "_layers")):
        return NUMBER
    return TENSOR if owner.kind is Kind.DISTRIBUTION else UNKNOWN


def parameter_of(module: Value) -> Value:
    return RESULT._replace(name="parameter", origins=origins_in(module), marks=Mark.LEAF)


def layer_result(layer: Value, arguments: Arguments) -> Value:
    """Return the result of calling a module whose `forward` is not in the program."""
    if layer.name in RECURRENT_LAYERS:
        x = arguments.get(0, "input")
        outputs = x if Mark.PACKED in x.marks else RESULT
        return tuple_of(outputs, tuple_of(RESULT, RESULT) if layer.name == "LSTM" else RESULT)
    return tuple_of(RESULT, RESULT) if layer.name in ("LSTMCell", "MultiheadAttention") else RESULT


def method_result(owner: Value, name: str, arguments: Arguments) -> Value:
    """Return the result of calling a method that the program does not define."""
    if owner.kind is Kind.TENSOR:
        return tensor_operation(name, arguments._replace(positional=[owner, *arguments.positional]))
    if owner.kind is Kind.MODULE:
        return _module_method_result(owner, name, arguments)
    if owner.name == "GradScaler" and name == "scale":
        return RESULT
    if owner.kind is Kind.DISTRIBUTION:
        return DATA if name == "sample" else RESULT
    if owner.kind is Kind.DICT:
        value = owner.parts[0]
        results = {"items": list_of(tuple_of(OTHER, value)), "values": list_of(value), "keys": list_of(OTHER)}
        results |= {"get": join(value, arguments.get(1)), "pop": value, "copy": owner}
        return results.get(name, UNKNOWN)
    if owner.kind is Kind.LIST:
        return {"pop": element_of(owner), "copy": owner, "index": NUMBER, "count": NUMBER}.get(name, UNKNOWN)
    if owner.kind is Kind.TEXT:
        return list_of(TEXT) if name in ("split", "splitlines", "readlines") else TEXT
    if name == "item":
        return NUMBER
    if owner.kind is Kind.ARRAY or name in ("astype", "to_numpy"):
        return ARRAY
    return owner if owner.kind in (Kind.PENDING, Kind.OTHER) else UNKNOWN


def _module_method_result(module: Value, name: str, arguments: Arguments) -> Value:
    if name in CASTS or name in ("train", "eval", "apply"):
        return module
    if name in ("values", "items"):  # It is a ModuleDict or a ParameterDict.
        return method_result(container(Kind.DICT, element_of(module)), name, arguments)
    if name == "forward":
        return layer_result(module, arguments)
    if name == "state_dict":
        return container(Kind.DICT, DATA.marked(Mark.SHARED))._replace(name=name)
    layer = Value(Kind.MODULE, origins=module.origins)
    contents = {"parameters": parameter_of(module), "buffers": DATA, "modules": layer, "children": layer}
    if name.removeprefix("named_") not in contents:
        return UNKNOWN
    element = contents[name.removeprefix("named_")]
    return list_of(tuple_of(TEXT, element) if name.startswith("named_") else element)


def arithmetic_result(a: Value, b: Value) -> Value:
    """Return the result of an operator such as `+`."""
    kinds = {a.kind, b.kind}
    if Kind.TENSOR in kinds:
        return Value(Kind.TENSOR, gradient=gradient_of([a, b]))
    if a.kind is Kind.TEXT:
        return TEXT
    if Kind.SHAPE in kinds:
        return Value(Kind.SHAPE)
    sequences = [value for value in (a, b) if value.kind in (Kind.LIST, Kind.TUPLE)]
    if sequences and Kind.ARRAY not in kinds:
        return list_of(join_all(element_of(value) for value in (a, b) if value.kind is not Kind.NUMBER))
    if Kind.PENDING in kinds:
        return PENDING
    if a.is_unknown or b.is_unknown:
        return UNKNOWN
    if Kind.ARRAY in kinds:
        return ARRAY
    return NUMBER if kinds == {Kind.NUMBER} else OTHER
