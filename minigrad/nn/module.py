"""`Module`, the base class of every layer and network, and the hooks that can be attached to a module.

A module keeps its layers, parameters and buffers as ordinary attributes, so a network is a tree of modules. Only
buffers need to be registered. A method such as `parameters()` finds what it needs by searching the attributes, with
`walk` from `autodiff/models.py`. Each thing that it finds has a path, such as `blocks.0.weight`, and a parameter with
several paths is called tied.

Every tensor also has an id, and `loss.backward()` returns the gradients by id. That is why the methods below say
whether they keep the ids: gradients and an optimizer's state fit only the parameters whose ids they were made for.
"""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable, Iterator, Mapping
from types import NoneType
from typing import TYPE_CHECKING, Any, ParamSpec, Protocol, Self, TypeVar

from minigrad.autodiff.models import ModuleBase, Parameter, members, tensors_of, walk
from minigrad.core import Device, DeviceLike, DTypeLike, Tensor, Tracked, as_dtype
from minigrad.core.errors import DTypeError
from minigrad.core.id_maps import Memo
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

# When a module's `forward` raises, each of these is called as `function(error, module, args, kwargs)`.
# `minigrad/__init__.py` adds them. One puts the layer's path into the error, and another adds a porting hint.
FORWARD_ERROR_HANDLERS: list[Callable[[Exception, Any, tuple[object, ...], dict[str, object]], None]] = []
# Every module in memory, by its `id()`, so that `mg.draw` can find the paths of the parameters on a tape.
LIVE_MODULES: weakref.WeakValueDictionary[int, Module] = weakref.WeakValueDictionary()
# The key under which `Module.__deepcopy__` lists, in `copy.deepcopy`'s memo, the modules that it has copied so far.
_COPIED_MODULES = "minigrad modules"
# A module's `repr` leaves out any setting whose own `repr` has this many characters or more.
_SETTING_LENGTH_LIMIT = 40


class Hook(Tracked):
    """A function that is attached to a module, to be called before or after each of its `forward` calls.

    Making a `Hook` adds it to the module's tuple `attribute`, which is `_hooks` or `_pre_hooks`. `remove()` takes it
    off again, as does leaving a `with` block.
    """

    def __init__(self, module: Module, attribute: str, function: Callable[..., Any]) -> None:
        # A weak reference avoids a cycle, so a module with hooks is still freed without the garbage collector.
        self._module = weakref.ref(module)
        self._attribute = attribute
        self.function = function
        setattr(module, attribute, (*getattr(module, attribute), self))

    def remove(self) -> None:
        """Take this hook off its module."""
        module = self._module()
        if module is None:
            return
        remaining = tuple(hook for hook in getattr(module, self._attribute) if hook is not self)
        setattr(module, self._attribute, remaining)
        if not remaining:
            # This leaves the module exactly as it was before any hook, so what `mg.jit` traced then is valid again.
            delattr(module, self._attribute)

    def __rebound__(self, rebind: Rebinding) -> Hook:
        """Return the hook that a copy of the module should have. `Rebinding` calls this method.

        The hook's function may be a method of the module, or a closure over its layers. The copy then needs a
        function that refers to the copy instead.
        """
        old_function = vars(self).get("function")  # a hook that is still being copied has no function yet
        new_function = rebind(old_function)
        if new_function is old_function:
            return self
        new_hook = copy.copy(self)
        new_hook.function = new_function
        return new_hook

    def __getstate__(self) -> dict[str, object]:
        # A weak reference cannot be pickled, so the state holds the module itself.
        return vars(self) | {"_module": self._module()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        module = state["_module"]
        # Calling `NoneType` returns None, just as calling a dead weak reference does.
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
    """The base class of every layer and network. Keep layers and parameters as attributes, and write `forward`.

    Call the module itself, as `module(x)`, to run `forward` together with any hooks. Layers and parameters inside
    lists, dicts, dataclasses and other trees are found too. Only an `nn.Parameter` is trained. For a tensor that should
    move and be saved with the module but not be trained, use `register_buffer`.

    Attributes:
        training: Whether the module is in training mode, as it is at first. `train()` and `eval()` set it.

    Examples:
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
    _hooks: tuple[Hook, ...] = ()  # called after `forward`
    _pre_hooks: tuple[Hook, ...] = ()  # called before `forward`

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        module = super().__new__(cls)
        # This is done here and not in `__init__`, so that a subclass may forget to call `super().__init__()`.
        module.training = True
        LIVE_MODULES[id(module)] = module
        return module

    def __init__(self) -> None:
        pass

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Compute the module's output. A subclass defines this, and a caller runs it as `module(x)`."""
        raise NotImplementedError(f"{type(self).__name__} has no forward method. Define forward(self, x).")

    def __call__(self: _HasForward[P, R_co], *args: P.args, **kwargs: P.kwargs) -> R_co:
        """Run the pre-hooks, `forward` and the hooks, and return the output."""
        for hook in self._pre_hooks:
            new_args = hook.function(self, args)
            if new_args is not None:
                args = new_args if isinstance(new_args, tuple) else (new_args,)  # type: ignore[assignment]
        try:
            output = self.forward(*args, **kwargs)
        except Exception as error:
            for function in FORWARD_ERROR_HANDLERS:
                function(error, self, args, kwargs)
            raise
        for hook in self._hooks:
            new_output = hook.function(self, args, output)
            if new_output is not None:
                output = new_output
        return output

    def __deepcopy__(self, memo: Memo) -> Self:
        """Make Python's usual deep copy, and then point any closures in it at the copy's own layers.

        `copy.deepcopy` does not copy functions. So an attribute such as `lambda x: self.layer(x)` would otherwise
        still run the original's layer.
        """
        is_outermost = _COPIED_MODULES not in memo
        copied_modules = memo.setdefault(_COPIED_MODULES, [])
        duplicate = copy._reconstruct(self, memo, *self.__reduce_ex__(4))  # type: ignore[attr-defined]
        copied_modules.append(duplicate)
        # A closure may refer to any layer of the tree, so the rebinding waits until the whole tree has been copied.
        if is_outermost:
            del memo[_COPIED_MODULES]
            copies = {key: x for key, x in memo.items() if isinstance(x, (Module, Tensor))}
            rebind = Rebinding(copies, is_for_one_call=False)
            for module in copied_modules:
                vars(module).update({name: rebind(value) for name, value in vars(module).items()})
        return duplicate

    def register_forward_hook(self, hook: Callable[[Any, tuple[Any, ...], Any], Any]) -> Hook:
        """Call `hook(module, args, output)` after each `forward`. A result other than `None` replaces the output.

        This method returns a handle. To take the hook off again, call the handle's `remove()`, or use the handle in a
        `with` statement.

        Examples:
            >>> layer = nn.ReLU()
            >>> with layer.register_forward_hook(lambda module, args, output: 10 * output):
            ...     layer(mg.ones(2))
            tensor([10., 10.])
        """
        return Hook(self, "_hooks", hook)

    def register_forward_pre_hook(self, hook: Callable[[Any, tuple[Any, ...]], Any]) -> Hook:
        """Call `hook(module, args)` before each `forward`. A result other than `None` replaces the arguments.

        `args` holds only the positional arguments. This method returns a handle, as `register_forward_hook` does.
        """
        return Hook(self, "_pre_hooks", hook)

    def __setattr__(self, name: str, value: Any) -> None:
        """Set an attribute, but refuse to overwrite a parameter with something that would not be trained.

        A buffer's new value is copied into a new tensor. A parameter or buffer that has no name gets one, for error
        messages.
        """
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
        """Keep a copy of `tensor` as a buffer: state that moves and is saved with the module, but is not trained.

        Args:
            name: The attribute that will hold the buffer.
            tensor: The buffer's value, or `None` for a buffer that has no value yet.
            persistent: Whether `state_dict` and saved files include the buffer.

        Examples:
            >>> counter = nn.Module()
            >>> counter.register_buffer("count", mg.zeros(()))
            >>> list(counter.state_dict()), list(counter.parameters())
            (['count'], [])
        """
        if not name or "." in name or (hasattr(self, name) and name not in self._buffers):
            raise ValueError(f"Cannot register the buffer {name!r}: use a name that is free and has no dot.")
        value = None if tensor is None else Tensor(tensor)
        self._buffers = {**self._buffers, name: persistent}
        setattr(self, name, value)

    def add_module(self, name: str, module: Module | None) -> None:
        """Keep `module` as the attribute `name`, which may replace another module. This suits a computed name."""
        if module is not None and not isinstance(module, Module):
            raise TypeError(f"add_module takes a name and then a module, but got {module!r}.")
        if not isinstance(name, str):
            raise TypeError(f"A module's name is a string, not {name!r}. Write str({name!r}).")
        if not name or "." in name or name in self._buffers or not isinstance(getattr(self, name, None), Module | None):
            raise ValueError(f"Cannot add the module {name!r}: use a name that is free and has no dot.")
        setattr(self, name, module)

    # Walking the tree

    def _unique(self, kind: type, keep_repeats: bool = False) -> list[tuple[str, Any]]:
        """Return `(path, item)` for each instance of `kind` in the tree.

        An item that has several paths is listed under the first, or with `keep_repeats` under each of them.
        """
        found: dict[object, tuple[str, Any]] = {}
        for path, item, _ in walk(self):
            if isinstance(item, kind):
                found.setdefault(path if keep_repeats else id(item), (path, item))
        return list(found.values())

    def named_modules(self) -> Iterator[tuple[str, Module]]:
        """Iterate over `(path, module)` for this module, whose path is `""`, and for every module inside it."""
        return iter(self._unique(Module))

    def modules(self) -> Iterator[Module]:
        """Iterate over this module and every module inside it, at any depth."""
        return (module for _, module in self.named_modules())

    def named_children(self) -> Iterator[tuple[str, Module]]:
        """Iterate over `(path, module)` for the modules directly inside this module."""
        return ((name, member) for name, member in members(self) if isinstance(member, Module))

    def children(self) -> Iterator[Module]:
        """Iterate over the modules directly inside this module."""
        return (module for _, module in self.named_children())

    def named_parameters(self, *, remove_duplicate: bool = True) -> Iterator[tuple[str, Parameter]]:
        """Iterate over `(path, parameter)` for every parameter in the tree, with paths such as `blocks.0.weight`.

        Args:
            remove_duplicate: Whether a tied parameter, which has several paths, comes only under its first path.
        """
        params = self._unique(Parameter, keep_repeats=not remove_duplicate)
        if remove_duplicate:
            for path, param in params:
                set_name(param, path)  # so that error messages can call the parameter by its path
        return iter(params)

    def parameters(self) -> Iterator[Parameter]:
        """Iterate over every parameter in the tree. A tied parameter comes once."""
        return (param for _, param in self.named_parameters())

    def named_buffers(self) -> Iterator[tuple[str, Tensor]]:
        """Iterate over `(path, buffer)` for every buffer in the tree."""
        return ((path, tensor) for path, tensor in self._unique(Tensor) if not isinstance(tensor, Parameter))

    def buffers(self) -> Iterator[Tensor]:
        """Iterate over every buffer in the tree."""
        return (buffer for _, buffer in self.named_buffers())

    # Changing the whole tree in place

    def apply(self, function: Callable[[Any], object]) -> Self:
        """Call `function` on every module in the tree, children before their parents, and return this module.

        A common use is to initialise weights.
        """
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
        """Put the whole tree into training mode, or with `False` into evaluation mode, and return this module.

        The mode matters to layers such as `nn.Dropout` and `nn.BatchNorm2d`.
        """
        for module in self.modules():
            if module.training != bool(mode):
                module.training = bool(mode)
        return self

    def eval(self) -> Self:
        """Put the whole tree into evaluation mode, which switches dropout off, and return this module.

        Batch normalisation then uses its running statistics. Ops are still recorded on the tape: `mg.no_grad` stops
        that.
        """
        return self.train(False)

    def freeze(self) -> Self:
        """Set `requires_grad` to False on every parameter, so that none is trained, and return this module."""
        for param in self.parameters():
            param.requires_grad = False
        return self

    def unfreeze(self) -> Self:
        """Set `requires_grad` to True on every float parameter, and return this module."""
        for param in self.parameters():
            param.requires_grad = param.dtype.kind == "f"
        return self

    @advised  # if the caller passes arguments that only another framework takes, the error says what to write
    def to(self, device: DeviceLike) -> Self:
        """Move the parameters and buffers to `device` in place, and return this module. They keep their ids."""
        device = Device(device)
        for _, tensor in self._unique(Tensor):
            writes.move(tensor, tensor.dtype, device)
        return self

    def astype(self, dtype: DTypeLike) -> Self:
        """Cast the float parameters and buffers in place, and return this module. They keep their ids."""
        dtype = as_dtype(dtype)
        if dtype.kind != "f":
            raise DTypeError(f"A module computes in float32 or float64, not {dtype}.")
        for _, tensor in self._unique(Tensor):
            if tensor.dtype.kind == "f":
                writes.move(tensor, dtype, tensor.device)
        return self

    # Copying values in and out

    def fork(self, device: DeviceLike) -> Self:
        """Return a copy of this module on `device`, whose parameters and buffers keep the ids of the originals.

        Gradients are looked up by id, so the copy's gradients can be used to update this module. `copy.deepcopy` gives
        new ids instead.
        """
        device = Device(device)
        copies: dict[int, Any] = {}  # `deepcopy` fills this with the copy of each object, by the original's `id()`
        replica = copy.deepcopy(self, copies)
        for _, tensor in self._unique(Tensor):
            copies[id(tensor)].id = tensor.id
        return replica.to(device)

    def copy_from(self, source: Module) -> Self:
        """Copy the values of all the parameters and buffers from `source`, on any device, and return this module."""
        load_values(tensors_of(self, saved_only=False), tensors_of(source, saved_only=False), strict=True)
        return self

    def state_dict(self) -> dict[str, Tensor]:
        """Return copies of the parameters and persistent buffers, by path. A tied one is listed under each path."""
        return {path: tensor.detach() for path, tensor in tensors_of(self, saved_only=True).items()}

    def load_state_dict(self, state_dict: Mapping[str, TensorLike], strict: bool = True) -> UnmatchedKeys:
        """Copy values into the parameters and persistent buffers. If any value does not fit, nothing changes.

        Args:
            state_dict: Tensors or arrays by path, as `state_dict()` returns them.
            strict: Whether a missing or an unexpected path is an error.

        Returns:
            The lists `missing_keys` and `unexpected_keys`, as a named tuple. With `strict`, both are empty.
        """
        return load_values(tensors_of(self, saved_only=True), state_dict, strict)

    def save_weights(self, path: File) -> None:
        """Save the parameters and persistent buffers in the safetensors format.

        Args:
            path: A file's path or a binary file object. A file at a path is written atomically, so an interrupted save
                leaves no partial file there.
        """
        from minigrad.files import weights  # imported on first use, to keep `import minigrad` quick

        weights.save(path, self)

    def load_weights(self, path: File, strict: bool = True) -> UnmatchedKeys:
        """Load the parameters and persistent buffers from a safetensors file, as `load_state_dict` does.

        Args:
            path: A file's path or a binary file object. It may hold weights that minigrad or PyTorch saved, or a
                checkpoint, whose model is then loaded.
            strict: Whether a missing or an unexpected path is an error.
        """
        from minigrad.files import weights

        return weights.load(path, self, strict)

    def update_params(self, values: Mapping[int, TensorLike]) -> Self:
        """Assign new values to parameters, and return this module.

        Args:
            values: A map from parameter ids to values, such as the `step` of an optimizer like `optim.Adam` returns.
        """
        params = {param.id: (path, param) for path, param in self.named_parameters()}
        unknown_ids = [key for key in values if key not in params]
        if unknown_ids:
            raise ValueError(f"No parameter of this module has the ids {unknown_ids}. Are they another model's?")
        targets = {}
        values_by_path = {}
        for key in values:
            path, param = params[key]
            targets[path] = param
            values_by_path[path] = values[key]
        load_values(targets, values_by_path, strict=True)
        return self

    def extra_repr(self) -> str:
        """Return the settings that `repr` shows between the brackets. By default: the short, simple attributes."""
        settings = []
        for name, value in vars(self).items():
            is_setting = name != "training" and not name.startswith("_")
            if (
                is_setting
                and type(value) in (bool, int, float, str, tuple)
                and len(repr(value)) < _SETTING_LENGTH_LIMIT
            ):
                settings.append(f"{name}={value!r}")
        return ", ".join(settings)

    def __repr__(self) -> str:
        return self._render(())

    def _render(self, ancestors: tuple[Module, ...]) -> str:
        """Return the `repr` of this module, with each child indented on lines of its own.

        `ancestors` are the modules that contain this one. A child that is among them is shown as "...", since
        rendering it would never end.
        """
        body = ""
        for name, child in self.named_children():
            text = "..." if child in ancestors else child._render((*ancestors, self))
            body += f"\n({name}): {text}".replace("\n", "\n  ")
        if body:
            body += "\n"
        return f"{type(self).__name__}({self.extra_repr()}{body})"
