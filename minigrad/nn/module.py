"""`Module`: the tree of layers and weights that a network is."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable, Iterator, Mapping
from types import NoneType
from typing import TYPE_CHECKING, Any, ParamSpec, Protocol, Self, TypeVar

from minigrad.autodiff.models import ModuleBase, Parameter, members, tensors_of, walk
from minigrad.core import Device, DeviceLike, DTypeLike, Tensor, Tracked, as_dtype
from minigrad.core.errors import DTypeError
from minigrad.core.slots import name_of, set_name
from minigrad.files.loading import UnmatchedKeys, load_values
from minigrad.ops import writes
from minigrad.ops.operands import TensorLike
from minigrad.porting.hooks import advised
from minigrad.transforms.rebinding import Rebinding

if TYPE_CHECKING:
    from minigrad.files.tensor_files import File

P = ParamSpec("P")
R_co = TypeVar("R_co", covariant=True)

# The package puts here what adds a layer's path to an error: `function(error, module, args, kwargs)`.
ON_FAILURE: list[Callable[[Exception, Any, tuple[Any, ...], dict[str, Any]], None]] = []
# Every module in memory, so that `mg.draw` can find the paths of the parameters on a tape.
ALIVE: weakref.WeakValueDictionary[int, Module] = weakref.WeakValueDictionary()


class Hook(Tracked):
    """A registered hook. `remove()` takes it off again, as does leaving a `with` block."""

    def __init__(self, module: Module, attribute: str, function: Callable[..., Any]) -> None:
        # Weak, so that a hooked module is still freed without the garbage collector.
        self._module, self._attribute, self.function = weakref.ref(module), attribute, function
        setattr(module, attribute, (*getattr(module, attribute), self))

    def remove(self) -> None:
        if (module := self._module()) is not None:
            setattr(module, self._attribute, tuple(h for h in getattr(module, self._attribute) if h is not self))
            if not getattr(module, self._attribute):
                delattr(module, self._attribute)  # just as it was, so what mg.jit recorded before still holds

    def __rebound__(self, rebound: Rebinding) -> Hook:
        """For a copy of the module, since the function may be one of its methods or a closure over its layers."""
        old = vars(self).get("function")  # a hook that is still being copied has none yet
        function = rebound(old)
        if function is old:
            return self
        twin = copy.copy(self)
        twin.function = function
        return twin

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_module": self._module()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        module = state["_module"]
        vars(self).update(state, _module=NoneType if module is None else weakref.ref(module))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


class _HasForward(Protocol[P, R_co]):
    """A module as `__call__` sees it, so that type checkers give a call the signature of that module's `forward`."""

    _hooks: tuple[Hook, ...]
    _pre_hooks: tuple[Hook, ...]

    def forward(self, *args: P.args, **kwargs: P.kwargs) -> R_co: ...


class Module(ModuleBase):
    """A part of a network. Keep layers and parameters as attributes, and write `forward`.

    Those inside lists, dicts, dataclasses and other trees are found too.

    >>> class Scale(nn.Module):
    ...     def __init__(self):
    ...         super().__init__()
    ...         self.gains = [nn.Parameter(mg.ones(3))]
    ...     def forward(self, x):
    ...         return x * self.gains[0]
    >>> list(Scale().state_dict())
    ['gains.0']
    """

    training: bool
    _hooks: tuple[Hook, ...] = ()
    _pre_hooks: tuple[Hook, ...] = ()

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        module = super().__new__(cls)
        module.training = True  # here, so that forgetting super().__init__() does no harm
        ALIVE[id(module)] = module
        return module

    def __init__(self) -> None:
        pass

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no forward method. Define forward(self, x).")

    def __call__(self: _HasForward[P, R_co], *args: P.args, **kwargs: P.kwargs) -> R_co:
        for hook in self._pre_hooks:
            if (changed := hook.function(self, args)) is not None:
                args = changed if isinstance(changed, tuple) else (changed,)  # type: ignore[assignment]
        try:
            output = self.forward(*args, **kwargs)
        except Exception as error:
            for function in ON_FAILURE:
                function(error, self, args, kwargs)
            raise
        for hook in self._hooks:
            if (changed := hook.function(self, args, output)) is not None:
                output = changed
        return output

    def __deepcopy__(self, memo: dict[Any, Any]) -> Self:
        """The default copy. But that shares closures with the original, so those over its layers are made anew."""
        is_outermost = "minigrad modules" not in memo
        copied = memo.setdefault("minigrad modules", [])
        twin = copy._reconstruct(self, memo, *self.__reduce_ex__(4))  # type: ignore[attr-defined]
        copied.append(twin)
        if is_outermost:
            del memo["minigrad modules"]
            copies = {key: x for key, x in memo.items() if isinstance(x, (Module, Tensor))}
            rebound = Rebinding(copies, is_for_one_call=False)
            for module in copied:
                vars(module).update({name: rebound(value) for name, value in vars(module).items()})
        return twin

    def register_forward_hook(self, hook: Callable[[Any, tuple[Any, ...], Any], Any]) -> Hook:
        """Call `hook(module, args, output)` after each forward. What it returns, unless None, replaces the output."""
        return Hook(self, "_hooks", hook)

    def register_forward_pre_hook(self, hook: Callable[[Any, tuple[Any, ...]], Any]) -> Hook:
        """Call `hook(module, args)` before each forward. What it returns, unless None, replaces the arguments."""
        return Hook(self, "_pre_hooks", hook)

    def __setattr__(self, name: str, value: Any) -> None:
        old = self.__dict__.get(name)
        if isinstance(old, Parameter) and value is not None and not isinstance(value, Parameter):
            raise TypeError(
                f"'{name}' is a parameter, and a {type(value).__name__} in its place would not be trained. "
                f"Use .{name}.assign(value), or wrap the value in nn.Parameter."
            )
        if name in self._buffers and value is not None and value is not old:
            value = Tensor(value)
        if isinstance(value, Parameter) or (name in self._buffers and value is not None):
            set_name(value, name_of(value) or f"{type(self).__name__}.{name}")
        super().__setattr__(name, value)

    def register_buffer(self, name: str, tensor: TensorLike | None, persistent: bool = True) -> None:
        """Keep a copy of `tensor` as state that moves and is saved with the module, but is not trained."""
        if not name or "." in name or (hasattr(self, name) and name not in self._buffers):
            raise ValueError(f"Cannot register the buffer {name!r}: use a name that is free and has no dot.")
        value = None if tensor is None else Tensor(tensor)
        self._buffers = {**self._buffers, name: persistent}
        setattr(self, name, value)

    def add_module(self, name: str, module: Module | None) -> None:
        """Keep `module` as the attribute `name`, for a name that is computed. It may replace another module."""
        if module is not None and not isinstance(module, Module):
            raise TypeError(f"add_module takes a name and then a module, but got {module!r}.")
        if not isinstance(name, str):
            raise TypeError(f"A module's name is a string, not {name!r}. Write str({name!r}).")
        if not name or "." in name or name in self._buffers or not isinstance(getattr(self, name, None), Module | None):
            raise ValueError(f"Cannot add the module {name!r}: use a name that is free and has no dot.")
        setattr(self, name, module)

    # Walking the tree

    def _unique(self, kind: type, repeat: bool = False) -> list[tuple[str, Any]]:
        first: dict[object, tuple[str, Any]] = {}
        for path, item, _ in walk(self):
            if isinstance(item, kind):
                first.setdefault(path if repeat else id(item), (path, item))
        return list(first.values())

    def named_modules(self) -> Iterator[tuple[str, Module]]:
        """This module, under the path '', and every module inside it."""
        return iter(self._unique(Module))

    def modules(self) -> Iterator[Module]:
        return (module for _, module in self.named_modules())

    def named_children(self) -> Iterator[tuple[str, Module]]:
        """The modules directly inside this one."""
        return ((name, member) for name, member in members(self) if isinstance(member, Module))

    def children(self) -> Iterator[Module]:
        return (module for _, module in self.named_children())

    def named_parameters(self, *, remove_duplicate: bool = True) -> Iterator[tuple[str, Parameter]]:
        """Each parameter with its path, such as `blocks.0.weight`. A tied one comes once, by default."""
        params = self._unique(Parameter, repeat=not remove_duplicate)
        for path, param in params if remove_duplicate else ():
            set_name(param, path)
        return iter(params)

    def parameters(self) -> Iterator[Parameter]:
        return (param for _, param in self.named_parameters())

    def named_buffers(self) -> Iterator[tuple[str, Tensor]]:
        return ((path, tensor) for path, tensor in self._unique(Tensor) if not isinstance(tensor, Parameter))

    def buffers(self) -> Iterator[Tensor]:
        return (buffer for _, buffer in self.named_buffers())

    # Changing the whole tree in place

    def apply(self, function: Callable[[Any], object]) -> Self:
        """Call `function` on every module, the innermost first; say, to initialise weights."""
        seen: set[int] = set()

        def visit(module: Module) -> None:
            if id(module) not in seen:
                seen.add(id(module))
                for child in list(module.children()):
                    visit(child)
                function(module)

        visit(self)
        return self

    def train(self, mode: bool = True) -> Self:
        """Switch dropout and the like on."""
        for module in self.modules():
            if module.training != bool(mode):
                module.training = bool(mode)
        return self

    def eval(self) -> Self:
        """Switch dropout and the like off. Gradients are still recorded; see `mg.no_grad`."""
        return self.train(False)

    def freeze(self) -> Self:
        """Set `requires_grad` to False on every parameter."""
        for param in self.parameters():
            param.requires_grad = False
        return self

    def unfreeze(self) -> Self:
        """Set `requires_grad` to True on every float parameter."""
        for param in self.parameters():
            param.requires_grad = param.dtype.kind == "f"
        return self

    @advised
    def to(self, device: DeviceLike) -> Self:
        """Move the parameters and buffers. They keep their ids."""
        device = Device(device)
        for _, tensor in self._unique(Tensor):
            writes.move(tensor, tensor.dtype, device)
        return self

    def astype(self, dtype: DTypeLike) -> Self:
        """Cast the float parameters and buffers. They keep their ids."""
        dtype = as_dtype(dtype)
        if dtype.kind != "f":
            raise DTypeError(f"A module computes in float32 or float64, not {dtype}.")
        for _, tensor in self._unique(Tensor):
            if tensor.dtype.kind == "f":
                writes.move(tensor, dtype, tensor.device)
        return self

    # Copying values in and out

    def fork(self, device: DeviceLike) -> Self:
        """A copy on `device` with the same ids, so that its gradients also fit this module."""
        device, twins = Device(device), dict[int, Any]()
        replica = copy.deepcopy(self, twins)
        for _, tensor in self._unique(Tensor):
            twins[id(tensor)].id = tensor.id
        return replica.to(device)

    def copy_from(self, source: Module) -> Self:
        """Take the values of the parameters and buffers of `source`, on whichever device it is."""
        load_values(tensors_of(self, saved_only=False), tensors_of(source, saved_only=False), strict=True)
        return self

    def state_dict(self) -> dict[str, Tensor]:
        """Copies of the parameters and buffers, by path. A tied one stands under each of its paths."""
        return {path: tensor.detach() for path, tensor in tensors_of(self, saved_only=True).items()}

    def load_state_dict(self, state_dict: Mapping[str, TensorLike], strict: bool = True) -> UnmatchedKeys:
        """Take values (tensors or arrays) by path. If anything does not fit, nothing changes.

        Without `strict`, missing and unexpected paths are returned instead of raised.
        """
        return load_values(tensors_of(self, saved_only=True), state_dict, strict)

    def save_weights(self, path: File) -> None:
        """Write the parameters and buffers to a safetensors file, atomically, or to a binary file object."""
        from minigrad.files import weights  # on first use, for the sake of `import minigrad`

        weights.save(path, self)

    def load_weights(self, path: File, strict: bool = True) -> UnmatchedKeys:
        """`load_state_dict` from a safetensors file or file object: ours, PyTorch's, or the model in a checkpoint."""
        from minigrad.files import weights

        return weights.load(path, self, strict)

    def update_params(self, values: Mapping[int, TensorLike]) -> Self:
        """Assign `{parameter id: value}`, the map that a bound optimizer's `step` returns."""
        params = {param.id: (path, param) for path, param in self.named_parameters()}
        if strangers := [key for key in values if key not in params]:
            raise ValueError(f"No parameter of this module has the ids {strangers}. Are they another model's?")
        load_values(dict(params[key] for key in values), {params[key][0]: values[key] for key in values}, strict=True)
        return self

    def extra_repr(self) -> str:
        """The settings that `repr` shows between the brackets."""
        simple = (bool, int, float, str, tuple)
        shown = {name: value for name, value in vars(self).items() if name != "training" and not name.startswith("_")}
        return ", ".join(
            f"{name}={value!r}" for name, value in shown.items() if type(value) in simple and len(repr(value)) < 40
        )

    def __repr__(self) -> str:
        return self._render(())

    def _render(self, above: tuple[Module, ...]) -> str:
        lines = [
            f"({name}): {'...' if child in above else child._render((*above, self))}"
            for name, child in self.named_children()
        ]
        body = "".join("\n  " + line.replace("\n", "\n  ") for line in lines) + "\n" * bool(lines)
        return f"{type(self).__name__}({self.extra_repr()}{body})"
