"""A mock of CuPy with two GPUs, so that the GPU code can be tested on any machine.

Its arrays hold NumPy data, and `emulation.py` runs its kernels. It offers only what minigrad needs, and it is strict,
so that code which passes here is likely to work on a real GPU.

Like CuPy, the mock refuses to mix its arrays with NumPy's, wraps indices that are out of range, gives 0-d arrays for
scalars, and lacks some keywords and dtypes. It sorts floats by their bits, and casts as a GPU does.

Where CuPy is slow or its behaviour is undefined, the mock does the worst. It refuses an array that is not on the
current GPU, fills `empty` with garbage, lets the *first* of repeated indices win, and refuses a copy between ranges
that overlap.

While a CUDA graph is being captured, the mock refuses everything but launches on that stream, and runs none of those.
No thread may synchronise that GPU in the meantime.

All work is done at once, but the mock keeps count of what a real GPU might not have finished yet. It refuses a kernel
or an upload on memory that another stream may still be using, and an upload from memory that is not pinned.
"""

import contextlib
import ctypes
import functools
import math
import operator
import statistics
import struct
import sys
import threading
import types
import weakref
from collections import Counter

import numpy as np

from minigrad.compiler.cuda import cublas
from tests.gpu import emulation, mock_cublas

GPUS = 2
# Counts of the copies "to host" and "to GPU", of kernel "launches", of cuBLAS's "products", of launches of CUDA
# "graphs", and of the launches and products that were enqueued "one by one", outside any graph.
traffic = Counter()
sources = {}  # all CUDA that was compiled, with its options
_exported = weakref.WeakValueDictionary()  # by address: the arrays that another library may hold
_emulating = threading.Lock()  # the emulation keeps its thread numbers in globals


class _State(threading.local):
    device = 0
    linalg = "ignore"
    capture = None  # the stream, and the work that has been put on it
    running_on = None  # the stream whose work is being done

    def __init__(self):
        self.streams = {}  # the current stream on each GPU


_state = _State()
_streams = weakref.WeakValueDictionary()  # by handle; the default streams all have the handle 0, and are not here
_capturing = {}  # the GPU of each stream that is being captured, in any thread
_finished = Counter()  # for each stream, how much of its work the host has waited for
_last_use = {}  # by the id of a block of GPU memory: the stream, and the number of its work that used the block
_pinned = {}  # by address: the stream and the number of the upload that reads from there, if any
freed_too_early = []  # the addresses of pinned memory that was let go before its upload was known to be over


class Device:
    compute_capability = "80"

    def __init__(self, device):
        assert 0 <= device < GPUS
        self.id = device

    def __enter__(self):
        self._before, _state.device = _state.device, self.id
        return self

    def __exit__(self, *exception):
        _state.device = self._before

    def synchronize(self):
        if self.id in _capturing.values():
            raise CUDARuntimeError("cudaErrorStreamCaptureUnsupported")
        for stream in [_default_streams[self.id], *_streams.values()]:
            if stream.device_id == self.id:
                stream.synchronize()


def _outside_a_capture():
    if _state.capture:
        raise CUDARuntimeError("cudaErrorStreamCaptureUnsupported")


def _enqueue(kind, stream, work):
    def counted():
        traffic[kind] += 1
        work()

    if _state.capture and _state.capture[0] == stream:
        _state.capture[1].append(counted)
    else:
        _outside_a_capture()
        if kind != "graphs":
            traffic["one by one"] += 1
        _state.running_on = (_streams[stream] if stream else _default_streams[_state.device]).advance()
        counted()


def _use(memory, stream):
    """Note that the stream's latest work uses this memory, which no unfinished work on another stream may do."""
    if id(memory) not in _last_use:
        weakref.finalize(memory, _last_use.pop, id(memory))
    other, number = _last_use.get(id(memory), (stream, 0))
    if max(stream.follows[other], _finished[other]) < number:
        raise RuntimeError("Two streams use the same memory, and neither waits for the other.")
    _last_use[id(memory)] = stream, stream.follows[stream]


class Event:
    """A marker in a stream. It counts as done only once the host has waited for it, which is the worst case."""

    def __init__(self, follows):
        self.follows = follows

    @property
    def done(self):
        return all(_finished[stream] >= number for stream, number in self.follows.items())

    def synchronize(self):
        for stream, number in self.follows.items():
            _finished[stream] = max(_finished[stream], number)


class Stream:
    def __init__(self, non_blocking=False):
        self.ptr, self.device_id = id(self) if non_blocking else 0, _state.device
        self.follows = Counter()  # for each stream, how much of its work comes before this stream's next
        if self.ptr:
            _streams[self.ptr] = self

    def use(self):
        assert self.device_id == _state.device
        _state.streams[self.device_id] = self

    def advance(self):
        self.follows[self] += 1
        return self

    def record(self):
        assert self.device_id == _state.device
        return Event(self.follows.copy())

    def wait_event(self, event):
        self.follows |= event.follows

    def synchronize(self):
        _outside_a_capture()
        Event(self.follows.copy()).synchronize()

    def begin_capture(self):
        assert self.ptr, "a stream that waits for the default one would stop other threads"
        _outside_a_capture()
        _state.capture = self.ptr, []
        _capturing[self] = self.device_id

    def end_capture(self):
        (_, works), _state.capture = _state.capture, None
        del _capturing[self]
        return Graph(works)


def _default_stream(index):
    with Device(index):
        return Stream()


_default_streams = [_default_stream(index) for index in range(GPUS)]


def get_current_stream():
    return _state.streams.get(_state.device, _default_streams[_state.device])


class PinnedMemory(bytearray):
    def __init__(self, size):
        super().__init__(size)
        self.ptr = np.frombuffer(self, "uint8").ctypes.data
        _pinned[self.ptr] = None, 0

    def __del__(self):
        if _pinned is not None:  # Python clears a module's variables as it exits
            stream, number = _pinned.pop(self.ptr)
            if _finished[stream] < number:
                freed_too_early.append(self.ptr)


class Graph:
    def __init__(self, works):
        self._works, self._device = works, _state.device

    def launch(self, stream=None):
        assert self._device == _state.device
        _enqueue("graphs", stream.ptr, lambda: [work() for work in self._works])


class MemoryPointer:
    def __init__(self, memory, ptr, device):
        self._memory, self.ptr, self._device = memory, ptr, device

    def __add__(self, offset):
        return MemoryPointer(self._memory, self.ptr + offset, self._device)

    def copy_from_host_async(self, mem, size, stream):
        _outside_a_capture()
        assert self._device == _state.device and self.ptr + size <= self._memory.ctypes.data + self._memory.nbytes
        assert mem in _pinned, "an asynchronous copy needs pinned memory"
        _use(self._memory, stream.advance())
        _pinned[mem] = stream, stream.follows[stream]
        traffic["to GPU"] += 1
        ctypes.memmove(self.ptr, mem, size)


def _root(array):
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def _unwrap(value):
    if isinstance(value, ndarray):
        if value._device != _state.device:
            raise ValueError(f"The array is on GPU {value._device}, but the current one is {_state.device}.")
        return value._array
    if isinstance(value, np.ndarray):
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    if type(value) is int and value >= 2**63:
        raise OverflowError("Python int too large to convert to C long")
    return type(value)(map(_unwrap, value)) if type(value) in (list, tuple) else value


def _wrap(array, source=None):
    if isinstance(array, tuple):
        return tuple(map(_wrap, array))
    out = object.__new__(ndarray)
    out._array, out._device, out.base = np.asarray(array), _state.device, None
    if source is not None and _root(out._array) is _root(source._array):
        out._device, out.base = source._device, source if source.base is None else source.base
    return out


KEYWORDS = {}  # the keywords that the mock accepts for each function; a test compares them with the real CuPy's


def _lifted(name, function, *keywords):
    """Return a NumPy function as a function on the mock's arrays, which accepts only these keywords."""
    KEYWORDS[name] = keywords

    def lifted(*args, **kwargs):
        if unknown := kwargs.keys() - set(keywords):
            raise TypeError(f"{name} got an unexpected keyword argument {unknown.pop()!r}")
        _outside_a_capture()
        with np.errstate(all="ignore"):
            result = function(*_unwrap(args), **{key: _unwrap(value) for key, value in kwargs.items()})
        if kwargs.get("out") is not None:
            return kwargs["out"]
        if isinstance(function, np.ufunc) and len(args) > function.nin:
            return args[-1]
        source = args[0] if args and isinstance(args[0], ndarray) else None
        return source if source is not None and result is source._array else _wrap(result, source)

    return lifted


def _in_range(array, key):
    """Return the key with its index arrays wrapped around into range, as they are on a GPU."""
    key = key if isinstance(key, tuple) else (key,)
    if not any(isinstance(item, np.ndarray) for item in key):
        return (*key, ...) if not any(item is ... for item in key) else key
    assert all(isinstance(item, np.ndarray) and item.dtype == "int64" for item in key), "only this form is modelled"
    return tuple(index % max(size, 1) for index, size in zip(key, array.shape))


def _in_place(function):
    def update(self, other):
        with np.errstate(all="ignore"):
            function(_unwrap(self), _unwrap(other))
        return self

    return update


class ndarray:
    __hash__ = None

    def __init__(self, shape, dtype=float, memptr=None, strides=None):
        memory = memptr._memory.ravel("K").view("uint8")
        self._array = np.ndarray(shape, dtype, memory, memptr.ptr - memory.ctypes.data, strides)
        self._device, self.base = memptr._device, None

    shape, ndim, size, dtype, strides, itemsize = (
        property(operator.attrgetter(f"_array.{name}"))
        for name in ("shape", "ndim", "size", "dtype", "strides", "itemsize")
    )
    device = property(lambda self: Device(self._device))
    data = property(lambda self: MemoryPointer(_root(self._array), self._array.ctypes.data, self._device))
    flags = property(lambda self: types.SimpleNamespace(c_contiguous=self._array.flags.c_contiguous))
    T = property(lambda self: _wrap(self._array.T, self))
    real = property(lambda self: _wrap(self._array.real, self))
    imag = property(lambda self: _wrap(self._array.imag, self))

    @property
    def __cuda_array_interface__(self):
        _exported[self.data.ptr] = self
        return {"typestr": self.dtype.str, "shape": self.shape, "data": (self.data.ptr, False)}

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Please use `.get()`.")

    def __array_ufunc__(self, ufunc, method, *inputs, **keywords):
        """CuPy answers NumPy's element-wise functions with its own."""
        return getattr(cupy, ufunc.__name__)(*inputs, **keywords) if method == "__call__" else NotImplemented

    def get(self, order="C"):
        with Device(self._device):
            get_current_stream().synchronize()
        traffic["to host"] += 1
        return np.array(self._array, order=order)

    def item(self):
        return self.get().item()

    def __bool__(self):
        return bool(self.item())

    def __int__(self):
        return int(self.item())

    def __len__(self):
        return len(self._array)

    def __getitem__(self, key):
        key = _in_range(self._array, _unwrap(key))
        is_view = not any(isinstance(item, np.ndarray) for item in key)
        return _wrap(self._array[key] if is_view else np.array(_unwrap(self)[key]), self)

    def __setitem__(self, key, value):
        array, key, value = _unwrap(self), _in_range(self._array, _unwrap(key)), _unwrap(value)
        if isinstance(key[0], np.ndarray):
            rest = array.shape[len(key) :]
            value = np.broadcast_to(value, key[0].shape + rest).reshape(key[0].size, *rest)[::-1]
            key = tuple(index.ravel()[::-1] for index in key)
        elif isinstance(value, np.ndarray) and np.shares_memory(array[key], value):
            if array[key].__array_interface__ == value.__array_interface__:
                return  # CuPy skips a copy of a view onto itself, as at the end of `x[key] += y`
            raise RuntimeError("cudaMemcpyAsync between ranges that overlap")
        array[key] = value

    def fill(self, value):
        _unwrap(self).fill(value)


def _astype(x, dtype, **keywords):
    saturates = x.dtype.kind == "f" and np.dtype(dtype).kind == "u"
    return np.asarray(np.maximum(x, 0) if saturates else x).astype(dtype, **keywords)


def _argsort(x, axis, kind):
    if x.dtype.kind == "f" and x.ndim == 1:  # a radix sort
        bits = x.view(f"i{x.itemsize}")
        x = np.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)
    return np.argsort(x, axis, kind)


def _position(name, x, axis=None):
    """Do `argmax` or `argmin`. Of several NaNs, the mock picks the last, whereas NumPy picks the first."""
    x, axis = (x.ravel(), 0) if axis is None else (x, axis)
    is_nan = np.flip(x != x, axis)
    return np.where(is_nan.any(axis), x.shape[axis] - 1 - is_nan.argmax(axis), getattr(x, name)(axis))


for _name in ("argmax", "argmin"):
    setattr(ndarray, _name, _lifted(f"ndarray.{_name}", functools.partial(_position, _name)))
ndarray.astype = _lifted("ndarray.astype", _astype, "order", "copy")
_COMPARISONS = ["lt", "le", "gt", "ge", "eq", "ne"]
for _name, _keywords in {
    **dict.fromkeys(["prod", "max", "min", "all"], ("axis", "keepdims")),
    "sum": ("axis", "keepdims", "dtype"),
    **dict.fromkeys(["reshape", "transpose", "swapaxes", "copy", "dot", "cumsum", "cumprod"], ()),
}.items():
    setattr(ndarray, _name, _lifted(f"ndarray.{_name}", getattr(np.ndarray, _name), *_keywords))
_BITWISE = ["and", "or", "xor", "rshift", "invert"]
for _name in ["add", "sub", "mul", "truediv", "matmul", "pow", "neg", *_BITWISE, *_COMPARISONS]:
    setattr(ndarray, f"__{_name}__", _lifted(f"ndarray.__{_name}__", getattr(operator, f"__{_name}__")))
for _name in ["add", "sub", "mul", "truediv"]:
    setattr(ndarray, f"__r{_name}__", _lifted(f"ndarray.__r{_name}__", getattr(np.ndarray, f"__r{_name}__")))
for _name in ["iadd", "isub", "imul", "itruediv", "ixor"]:
    setattr(ndarray, f"__{_name}__", _in_place(getattr(operator, _name)))


def _asarray(a, dtype=None, order=None):
    if isinstance(a, ndarray):
        same = np.asarray(_unwrap(a), dtype, order=order)
        return a if same is a._array else _wrap(same)
    if hasattr(a, "__cuda_array_interface__"):  # it lands on the current GPU, wherever it was
        return _wrap(_exported[a.__cuda_array_interface__["data"][0]]._array)
    _outside_a_capture()
    traffic["to GPU"] += 1
    return _wrap(np.array(a, dtype, order=order))


def _array(obj, dtype=None, order="K"):
    return _wrap(np.array(_asarray(obj)._array, dtype, order=order))


def _empty(shape, dtype=float):
    out = np.empty(shape, dtype)
    out.reshape(-1).view("uint8")[...] = 1 if out.dtype == bool else 0xF7
    return out


def _copyto(dst, src):
    assert src.flags.c_contiguous and (dst.shape, dst.dtype) == (src.shape, src.dtype), "across GPUs, only a memcpy"
    _unwrap(dst)[...] = src._array


def _broadcast_to(array, shape):
    """Broadcast to a view that can be written to, since CuPy has no read-only arrays."""
    view = np.broadcast_to(array, shape)
    memory = _root(array).ravel("K")
    offset = view.ctypes.data - memory.ctypes.data if view.size else 0
    return np.ndarray(view.shape, view.dtype, memory, offset, view.strides)


def _with_at(ufunc, lifted):
    def at(a, indices, b):
        if a.dtype.name not in ("int32", "uint32", "uint64", "float32", "float64"):
            raise TypeError(f"cupy.{ufunc.__name__}.at does not support {a.dtype}")
        ufunc.at(_unwrap(a), _in_range(a._array, _unwrap(indices)), _unwrap(b))

    lifted.at = at
    return lifted


def _factorising(function):
    """Wrap a factorisation so that, as in CuPy, a bad matrix gives garbage unless `errstate` says to raise."""

    def checked(a, *b):
        if b and a.shape[:-1] != b[0].shape[:-1]:
            raise ValueError("a must have (..., M, M) shape and b must have (..., M, K)")
        try:
            return function(a, *b)
        except np.linalg.LinAlgError:
            if _state.linalg == "raise":
                raise
            return np.ones_like(b[0] if b else a)

    return checked


@contextlib.contextmanager
def errstate(*, linalg):
    before, _state.linalg = _state.linalg, linalg
    try:
        yield
    finally:
        _state.linalg = before


class RawModule:
    def __init__(self, code, *, options=()):
        self._code, self._library = code, None
        sources[code] = options

    def compile(self):
        self._library = self._library or emulation.build(self._code)

    def get_function(self, name):
        self.compile()
        library = self._library
        assert name in library[1]

        def kernel(grid, block, args, stream=None):
            arguments = [_as_bytes(argument) for argument in args]  # a graph keeps them as they are now

            blocks = [_root(argument._array) for argument in args if isinstance(argument, ndarray)]

            def launch():
                for memory in blocks:
                    _use(memory, _state.running_on)
                with _emulating:
                    emulation.launch(*library, name, *grid, *block, arguments)

            _enqueue("launches", (stream or get_current_stream()).ptr, launch)

        return kernel


def _as_bytes(argument):
    if isinstance(argument, ndarray):  # a kernel gets the pointer, and knows nothing of the strides
        return struct.pack("P", _unwrap(argument).ctypes.data)
    if isinstance(argument, np.ndarray):
        assert argument.size == 1, "only an array of one element goes by value"
        return argument.tobytes()
    return struct.pack({int: "q", float: "d"}[type(argument)], argument)


class CUDARuntimeError(RuntimeError):
    pass


def _module(name, **members):
    module = types.ModuleType(name)
    vars(module).update(members)
    return module


_UFUNCS = """abs add arccos arccosh arcsin arcsinh arctan arctan2 arctanh bitwise_and bitwise_or bitwise_xor ceil
copysign cos cosh divide equal exp expm1 floor fmod greater_equal hypot isfinite less less_equal log log10 log1p
log2 logaddexp matmul maximum minimum multiply negative not_equal power rint sign sin sinh sqrt subtract tan tanh
left_shift right_shift"""
_FUNCTIONS = {
    **{name: (getattr(np, name), "out") for name in _UFUNCS.split()},
    **{name: (getattr(np, name), "dtype") for name in ("zeros", "eye", "arange")},
    "where": (np.where,),
    "ldexp": (np.ldexp,),
    "exp2": (lambda x: np.where(x < -1, np.nextafter(np.exp2(x), 0), np.exp2(x)),),  # CUDA's pow is a digit off
    "count_nonzero": (np.count_nonzero,),
    "concatenate": (np.concatenate, "axis"),
    "argsort": (_argsort, "axis", "kind"),
    "empty": (_empty, "dtype"),
    "broadcast_to": (_broadcast_to,),
    "floor_divide": (lambda a, b: np.floor(a / b) if a.dtype.kind == "f" else a // b,),
    "remainder": (lambda a, b: a - np.floor(a / b) * b if a.dtype.kind == "f" else a % b,),
}
_LINALG = {
    "det": (np.linalg.det,),
    "slogdet": (np.linalg.slogdet,),
    "svd": (np.linalg.svd, "full_matrices"),
    "eigh": (np.linalg.eigh,),
    "qr": (np.linalg.qr, "mode"),
    "solve": (_factorising(np.linalg.solve),),
    "cholesky": (_factorising(np.linalg.cholesky),),
}


def _irfft(a, n, axis, norm):
    """cuFFT's result is undefined unless the input is the spectrum of a real signal."""
    must_be_real = np.take(a, [0] if n % 2 else [0, n // 2], axis)
    return np.fft.irfft(a, n, axis, norm) + (np.nan if must_be_real.imag.any() else 0)


_FFT = {"fft": np.fft.fft, "ifft": np.fft.ifft, "rfft": np.fft.rfft, "irfft": _irfft}
_runtime = _module(
    "cupy.cuda.runtime",
    driverGetVersion=lambda: 13000,
    runtimeGetVersion=lambda: 13000,
    getDeviceCount=lambda: GPUS,
    pointerGetAttributes=lambda pointer: types.SimpleNamespace(device=_exported[pointer]._device),
    CUDARuntimeError=CUDARuntimeError,
)
cupy = _module(
    "cupy",
    **{name: _lifted(name, *entry) for name, entry in _FUNCTIONS.items()},
    ndarray=ndarray,
    asarray=_asarray,
    array=_array,
    copyto=_copyto,
    may_share_memory=lambda a, b: np.may_share_memory(a._array, b._array),
    nan=math.nan,
    RawModule=RawModule,
    cuda=_module(
        "cupy.cuda",
        Device=Device,
        Stream=Stream,
        get_current_stream=get_current_stream,
        alloc_pinned_memory=PinnedMemory,
        runtime=_runtime,
    ),
    fft=_module("cupy.fft", **{name: _lifted(f"fft.{name}", f, "n", "axis", "norm") for name, f in _FFT.items()}),
    linalg=_module("cupy.linalg", **{name: _lifted(f"linalg.{name}", *entry) for name, entry in _LINALG.items()}),
)
cupy.add, cupy.maximum = _with_at(np.add, cupy.add), _with_at(np.maximum, cupy.maximum)
KEYWORDS |= {"asarray": ("dtype", "order"), "array": ("dtype", "order"), "RawModule": ("code", "options")}
KEYWORDS |= {"ndarray.get": ("order",)}


def _erfinv(y):
    if not abs(y) < 1:
        return y * math.inf if abs(y) == 1 else math.nan
    x = -statistics.NormalDist().inv_cdf((1 - abs(y)) / 2) / math.sqrt(2)
    if abs(y) < 0.5:  # a step of Newton's method brings back the digits that 1 - y lost
        x -= (math.erf(x) - abs(y)) * math.sqrt(math.pi) / 2 * math.exp(x * x)
    return math.copysign(x, y)


def _gammaln(x):
    try:
        return math.lgamma(x)
    except (ValueError, OverflowError):
        return math.inf


_SPECIAL = {
    name: _lifted(f"cupyx.scipy.special.{name}", lambda x, f=f: np.vectorize(f, [x.dtype])(x))
    for name, f in {"erf": math.erf, "erfc": math.erfc, "erfinv": _erfinv, "gammaln": _gammaln}.items()
}
MODULES = {
    "cupy": cupy,
    "cupyx": _module("cupyx", errstate=errstate),
    "cupyx.scipy.special": _module("cupyx.scipy.special", **_SPECIAL),
}


def install():
    globals()["__name__"] = "cupy"  # so that mg.jit trusts this code as it does CuPy's
    sys.modules.update(MODULES)
    library = mock_cublas.library(lambda: _state.device, functools.partial(_enqueue, "products"))
    cublas._library = lambda: library
