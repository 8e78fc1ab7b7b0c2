"""The public names and their signatures are kept for good. `python -m tests.test_api` rewrites the list."""

import inspect

import minigrad as mg
from tests.helpers import ROOT, namespaces

PINNED = ROOT / "tests/public_api.txt"


class Shown(str):
    __repr__ = str.__str__


def signature(function):
    """Without annotations, which can change without breaking a program."""
    parameters = [
        p.replace(annotation=p.empty, default=p.default if p.default is p.empty else shown(p.default))
        for p in inspect.signature(function).parameters.values()
    ]
    return str(inspect.Signature(parameters))


def shown(default):
    return Shown(default.__name__) if callable(default) and hasattr(default, "__name__") else default


def class_lines(path, cls):
    if issubclass(cls, BaseException):
        yield f"{path}: {', '.join(base.__name__ for base in cls.__mro__[1:-3] if base.__module__ == 'builtins')}"
        return
    maker = next(filter(inspect.isfunction, (cls.__init__, cls.__new__)), None)
    yield path + (signature(maker) if maker else "")
    public_bases = [base for base in cls.__mro__[1:] if base in CLASSES]
    for name in sorted(set(dir(cls)) - {name for base in public_bases for name in dir(base)} | set(vars(cls))):
        member = inspect.getattr_static(cls, name)
        is_ours = any(name in vars(base) for base in cls.__mro__ if base.__module__.startswith("minigrad"))
        if is_ours and not name.startswith("_"):
            is_method = inspect.isfunction(member) or isinstance(member, (classmethod, staticmethod))
            yield f"{path}.{name}" + (signature(getattr(cls, name)) if is_method else "")


MEMBERS = {f"{space.__name__}.{name}": getattr(space, name) for space in namespaces(mg) for name in space.__all__}
CLASSES = [member for member in MEMBERS.values() if inspect.isclass(member)]


def public_api():
    for path, member in sorted(MEMBERS.items()):
        if inspect.isclass(member):
            yield from class_lines(path, member)
        else:
            yield path + (signature(member) if inspect.isfunction(member) else "")
    jitted = type(mg.jit(mg.sin))
    yield f"minigrad.jit(...).source{signature(jitted.source)}"


def test_the_public_names_and_signatures_are_the_pinned_ones():
    assert list(public_api()) == PINNED.read_text(encoding="utf-8").splitlines()


def test_the_word_is_axis_everywhere():
    assert [line for line in public_api() if "(dim" in line or " dim=" in line or "keepdim=" in line] == []


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in public_api()), encoding="utf-8")
