"""Porting hints: foreign code fails with its hint, and the suggested line does what that code does in its framework.

`python -m tests.test_porting_hints` copies the table of hints into the docs.
"""

import abc
import ast
import dataclasses
import itertools
import pickle
import re
import rlcompleter
import traceback

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn, optim
from minigrad.nn import functional as F
from minigrad.porting import advice
from tests.helpers import ROOT, namespaces, peer, values

PAGE, MARK = (
    ROOT / "docs/coming_from.md",
    "<!-- From here on, `python -m tests.test_porting_hints` writes the page. -->\n",
)
RNG = np.random.default_rng(0)
SHAPES = {"x": (4, 3), "y": (4, 3), "z": (2, 3, 4), "images": (2, 3, 4, 4), "weight": (2, 3)}
ARRAYS = {name: 2 * RNG.standard_normal(shape, "float32") for name, shape in SHAPES.items()}
ARRAYS |= {
    "v": np.float32([-1.0, 0.5, 2.0]),
    "a": np.float32([[2, 0.5, 0.1], [0.5, 1, 0.2], [0.1, 0.2, 1.5]]),
    "p": RNG.dirichlet([2, 3, 9], 4).astype("float32"),
    "mask": ARRAYS["x"] > 0,
    "idx": np.array([[2], [0], [1], [2]]),
    "rows": np.array([3, 0, 3, 1]),
}
ARRAYS["y"][0, 0] = ARRAYS["x"][0, 0]  # so that < and <= differ
BY_SECTION = {name: list(group) for name, group in itertools.groupby(advice.HINTS, lambda hint: hint.section)}
sections = pytest.mark.parametrize("section", BY_SECTION)


def names_for(library, tensor):
    """Return the variables that the table's rows use, made with PyTorch or with minigrad."""
    names = {name: tensor(array.copy()) for name, array in ARRAYS.items()}
    w, model = tensor(ARRAYS["x"].copy(), requires_grad=True), library.nn.Linear(3, 2)
    model.load_state_dict({"weight": names["weight"], "bias": names["v"][:2]})
    h = w * 2
    names |= {"w": w, "h": h, "loss": (h * h).sum(), "model": model, "lr": 0.1, "array": ARRAYS["x"]}
    names |= {"f": library.sin, "g": lambda x: (x * x * x).sum(), "nn": library.nn, "F": library.nn.functional}
    return names | {"optim": library.optim, "torch": library, "D": library.distributions, "device": w.device}


def ours(path=None):
    """Return the variables for running a row in minigrad, where `torch`, `jax` and `np` all stand for `mg`."""
    names = names_for(mg, mg.tensor)
    config, model = optim.SGDConfig(weight_decay=0.5), names["model"]
    names |= {"config": config, "adaptor": config.init(), "scheduler": optim.schedules.constant(0.1)}
    names |= {"opt": optim.SGD(model.parameters(), 0.1, weight_decay=0.5)}
    names |= {"grads": model(names["x"]).sum().backward(), "dataset": mg.data.TensorDataset(names["x"])}
    return names | {"mg": mg, "jax": mg, "np": mg, "data": mg.data, "key": 0, "path": path}


def theirs(hint, path=None):
    """Return the variables for running a hint's foreign code in the framework that it comes from."""
    first = hint.foreign_code.partition(".")[0]
    if first == "jax" or hint.foreign_code.startswith("x.at[") or "block_until" in hint.foreign_code:
        jax = peer("jax")
        peer("jax.scipy.special")
        names = {name: jax.numpy.asarray(array) for name, array in ARRAYS.items()}
        return names | {"jax": jax, "f": jax.numpy.sin, "key": jax.random.key(0)}
    if first in ("np", "scipy") or ".fill(" in hint.foreign_code:
        names = {name: array.copy() for name, array in ARRAYS.items()}
        return names | {"np": np, "scipy": peer("scipy")}
    torch = peer("torch")
    peer("torch.utils.checkpoint")
    names = names_for(torch, torch.tensor)
    names["loss"].backward(retain_graph=True)
    opt = torch.optim.SGD(names["model"].parameters(), 0.1, 0.9, weight_decay=0.5)
    names |= {"opt": opt, "scheduler": torch.optim.lr_scheduler.ConstantLR(opt, 1.0), "path": path}
    return names | {"data": torch.utils.data, "dataset": torch.utils.data.TensorDataset(names["x"])}


def run(code, names):
    """Run `code`, and return the value of its last statement, or of the variable that the statement assigns."""
    *first, last = ast.parse(code).body
    statements = first if isinstance(last, ast.Expr) else [*first, last]
    exec(compile(ast.Module(statements, []), code, "exec"), names)
    result = last.value if isinstance(last, ast.Expr) else getattr(last, "target", None) or last.targets[0]
    return eval(ast.unparse(result), names)


class Runs(nn.Module):
    def forward(self, code, names):
        return run(code, names)


@sections
def test_foreign_code_fails_with_its_hint(section):
    for hint in BY_SECTION[section]:
        names, expected = ours(), f"`{hint.line}`"
        if section == "SciPy" and hint.foreign_code.startswith("scipy"):
            names = {name: mg.tensor(ARRAYS[name], requires_grad=True) for name in "xpav"} | {"scipy": peer("scipy")}
        elif section == "Keywords":
            expected = "Write {}= instead of {}=.".format(*re.findall(r"(\w+)=", hint.line + hint.foreign_code))
        elif section == "Same name, different meaning":
            expected = re.findall(r"\.(\w+)\(", hint.line)[-1]
        with pytest.raises((AttributeError, TypeError, mg.TapeError, mg.ShapeError, mg.DeviceError)) as caught:
            (Runs() if "forward" in section else run)(hint.foreign_code, names)
        shown = "".join(traceback.format_exception(caught.value, limit=0))
        assert expected in str(caught.value) and "Did you mean" not in shown, hint.foreign_code


@sections
def test_each_suggested_line_runs(section, tmp_path):
    for hint in BY_SECTION[section]:
        run(hint.line, ours(tmp_path / "weights"))


# These hints have no value to compare. The foreign code needs a GPU, or it is a mistake that is typed only in minigrad.
NOT_RUNNABLE_IN_THE_ORIGINAL = (
    r"cuda\(|Config\(|config\.|epsilon=|model\.(device|summary|flatten_p)|random\.integers|data\.pad_seq|at\[0\]\.mul\("
    r"|adaptor\."
)
# For these hints both sides run, but the foreign code gives less or more than minigrad's line does.
OTHER_VALUE = (
    r"backends|accelerator|to_sparse|empty|half|bfloat16|cuda\.|gradcheck|clip_grad|pack_padded|requires_grad_|Buffer"
)


def leaves(value):
    if isinstance(value, (tuple, list)):
        return [leaf for part in value for leaf in leaves(part)]
    return [values(value.detach() if hasattr(value, "detach") else value)]


def is_numbers(value):
    if isinstance(value, (tuple, list)):
        return all(map(is_numbers, value))
    return isinstance(value, (int, float)) or (hasattr(value, "__array__") and not isinstance(value, type))


def rates(scheduler, opt):
    for _ in range(10):
        yield opt.param_groups[0]["lr"]
        opt.step()
        if "Plateau" in type(scheduler).__name__:
            scheduler.step(1.0)
        else:
            scheduler.step()


def rates_in_use(names):
    """Yield the rates with which minigrad's optimizer moves a bias whose gradient is 1, over ten steps."""
    opt, bias = names["opt"].with_weight_decay(0), names["model"].bias
    for _ in range(10):
        bias.assign(0)
        opt.step(bias.sum().backward())
        yield -bias[0].item()
        if isinstance(opt.lr, optim.schedules.reduce_on_plateau):
            opt.lr.step(1.0)


@pytest.mark.parametrize("section", [name for name in BY_SECTION if "Random" not in name and "draws" not in name])
@pytest.mark.filterwarnings("ignore")
def test_a_suggested_line_gives_the_same_values_as_the_original_framework(section, tmp_path):
    for hint in BY_SECTION[section]:
        if re.search(NOT_RUNNABLE_IN_THE_ORIGINAL, hint.foreign_code):
            continue
        foreign_names, our_names = theirs(hint, tmp_path / "theirs"), ours(tmp_path / "ours")
        expected = run(hint.foreign_code.replace("torch.compile(f)", "f"), foreign_names)  # Compiling takes a minute.
        got = run(hint.line, our_names)
        if "lr_scheduler" in hint.foreign_code:
            np.testing.assert_allclose(
                list(rates_in_use(our_names)),
                list(rates(expected, foreign_names["opt"])),
                rtol=1e-6,
                err_msg=hint.foreign_code,
            )
        elif is_numbers(expected) and not re.search(OTHER_VALUE, hint.foreign_code):
            for a, b in zip(leaves(got), leaves(expected), strict=True):
                assert a.shape == b.shape and a.dtype.kind == b.dtype.kind, hint.foreign_code
                assert section != "Types and devices" or a.dtype == b.dtype, hint.foreign_code
                np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-6, err_msg=hint.foreign_code)


@pytest.mark.parametrize("section", ["Random numbers", "Arguments of draws"])
def test_a_suggested_line_draws_from_the_same_distribution_as_the_original_framework(section):
    peer("torch").manual_seed(0)
    np.random.seed(0)
    for hint in BY_SECTION[section]:
        if (
            "mg.seed" in hint.line
            or "shuffle" in hint.foreign_code
            or re.search(NOT_RUNNABLE_IN_THE_ORIGINAL, hint.foreign_code)
        ):
            continue
        foreign_names, our_names, pairs = theirs(hint), ours(), []
        for seed in range(60):
            if "jax" in foreign_names:
                foreign_names["key"] = foreign_names["jax"].random.key(seed)
            pairs.append(
                [leaves(run(hint.line, our_names))[0], leaves(run(hint.foreign_code, foreign_names))[0].copy()]
            )
        got, expected = map(np.array, zip(*pairs))
        assert got.shape == expected.shape and got.dtype.kind == expected.dtype.kind, hint.foreign_code
        assert abs(got.mean() - expected.mean()) < 0.35 * expected.std(), hint.foreign_code
        assert 0.75 < got.std() / expected.std() < 1.33, hint.foreign_code


@pytest.mark.parametrize("name", ["clip_grad_norm_", "clip_grad_value_"])
def test_the_advised_clipping_is_pytorchs(name):
    (hint,) = [hint for hint in advice.HINTS if name in hint.foreign_code]
    foreign_names, our_names = theirs(hint), ours()
    run(hint.foreign_code, foreign_names)
    our_names["opt"] = optim.SGD([our_names["w"]], 1.0)
    run(hint.line, our_names)
    our_names["opt"].step(our_names["loss"].backward())
    np.testing.assert_allclose(our_names["w"].numpy(), ARRAYS["x"] - foreign_names["w"].grad.numpy(), atol=1e-5)


def hint_for(foreign_code):
    (hint,) = [hint for hint in advice.HINTS if hint.foreign_code == foreign_code]
    return hint


def test_the_lines_for_a_schedulers_step_change_the_rate_by_step_or_by_epoch():
    hint = hint_for("scheduler.step()")
    names = ours() | {"scheduler": optim.schedules.exponential(1.0, 0.5)}
    run(hint.line, names)
    np.testing.assert_allclose(list(rates_in_use(names)), 0.5 ** np.arange(10))
    for names["epoch"] in range(3):
        run(re.search("`(.*)`", hint.note)[1], names)
        np.testing.assert_allclose(list(rates_in_use(names)), 0.5 ** names["epoch"])


def test_a_schedule_cannot_be_assigned_to_an_optimizer_that_would_ignore_it():
    adaptor = optim.SGDConfig().init()
    with pytest.raises(AttributeError, match="gets its rate at each step"):
        adaptor.lr = optim.schedules.reduce_on_plateau(0.1)


def test_the_line_for_is_leaf_tells_a_leaf_from_a_result():
    line = hint_for("w.is_leaf").line
    names = ours()
    assert run(line, ours()) and not run(line, names | {"w": names["h"]})


def test_the_line_for_reset_parameters_draws_new_values_into_the_same_parameters():
    names = ours()
    weight = names["model"].weight
    run(hint_for("model.reset_parameters()").line, names)
    assert names["model"].weight is weight and 0 < abs(weight).max() <= 3**-0.5 < abs(ARRAYS["weight"]).max()


def test_a_weight_that_is_masked_in_place_between_two_uses_gets_the_cure():
    names = ours()
    w, mask = names["w"], names["mask"]
    first_use = w * w
    run(hint_for("w.data *= mask").line, names)
    with pytest.raises(mg.TapeError, match=r"weight \* mask"):
        (first_use * w).sum().backward()
    cured = ((w * mask) * (w * mask)).sum().backward()[w]
    np.testing.assert_allclose(cured.numpy(), 2 * ARRAYS["x"] * ARRAYS["mask"])


def test_a_hook_on_a_gradient_is_a_custom_op():
    (hint,) = [hint for hint in advice.HINTS if "register_hook" in hint.foreign_code]
    names = ours()
    np.testing.assert_allclose((3 * run(hint.line, names)).sum().backward()[names["w"]], 2 * np.sin(3), rtol=1e-6)


def test_no_foreign_name_is_an_attribute_or_a_completion():
    names = ours()
    holders = [("tensor", names["x"]), ("tensor", names["model"].weight), ("at", names["x"].at[0])]
    holders += [(kind, names[kind]) for kind in ("model", "opt", "adaptor", "config", "scheduler", "device")]
    holders += [("opt", names["adaptor"]), ("opt", optim.LBFGS(names["model"]))]
    for kind, holder in holders:
        lacking = advice.attributes_of(kind).keys() - {"max"}
        completer = rlcompleter.Completer({"it": holder})
        offered = {word[3:].rstrip("()") for word in completer.attr_matches("it.")}
        assert lacking and not lacking & {*offered, *dir(holder), *dir(type(holder))}
        for name in lacking:
            assert not hasattr(holder, name) and not hasattr(type(holder), name)
            with pytest.raises(AttributeError, match="write `"):
                getattr(holder, name)
    assert not {"cat", "randn", "clip_grad_norm_", "lr_scheduler"} & {n for m in namespaces(mg) for n in dir(m)}


def test_tensors_and_modules_keep_pythons_fast_paths():
    for cls in (mg.Tensor, nn.Parameter, nn.Module, optim.OptimizerAdaptor, type(optim.schedules.constant(1))):
        assert type(cls) is type and not hasattr(cls, "__getattr__")
    assert not hasattr(mg.ones(1), "__dict__")


def test_a_module_may_have_any_of_those_names():
    class Mixin(abc.ABC):  # noqa: B024
        def cuda(self):
            return "mixed in"

    @dataclasses.dataclass(eq=False)
    class Net(nn.Module, Mixin):
        device: str

        def __getattr__(self, name):
            return "made up" if name == "cpu" else object.__getattribute__(self, name)

    net = Net("mine")
    net.register_buffer("half", mg.ones(1))
    net.add_module("summary", nn.ReLU())
    assert (net.device, net.cuda(), net.cpu, net.half.item()) == ("mine", "mixed in", "made up", 1)


@pytest.mark.parametrize(
    ("code", "error", "message"),
    [
        ("from minigrad import cat", ImportError, r"mg.concatenate\("),
        ("from minigrad.nn.utils import clip_grad_norm_", ImportError, "global_norm"),
        ("from minigrad import nothing", ImportError, "cannot import"),
        ("from minigrad.utils.data import DataLoader", ModuleNotFoundError, "mg.data.DataLoader"),
        ("from minigrad.optim.lr_scheduler import StepLR", ModuleNotFoundError, "schedules.step"),
        ("from minigrad.nn.utils.rnn import pad_sequence", ModuleNotFoundError, "mg.data.pad_sequence"),
        ("from minigrad.distributions.normal import Normal", ModuleNotFoundError, "from minigrad.distributions"),
        ("import minigrad.nothing", ModuleNotFoundError, "'minigrad.nothing'$"),
        ("mg.zeros(2, 3, dtype=mg.int64)", TypeError, r"mg.zeros\(\(2, 3\)\)"),
        ("mg.ones(1, 2, 3, 4, 5)", TypeError, r"mg.ones\(\(2, 3\)\)"),
        ("mg.max(x, dim=1)", TypeError, r"no \[0\]"),
        ("model.to(dtype=mg.float64)", TypeError, "A module has astype"),
        ("model.to('cpu', non_blocking=True)", TypeError, r'write `x.to\("cpu"\)`'),
        ("mg.clamp(x, 0, 1)", AttributeError, r"x.clip\(0, 1\)"),
        ("mg.stop_gradient(x)", AttributeError, r"x.detach\(\)"),
        ("adaptor.zero_grad()", AttributeError, "nothing to clear"),
        ("F.softmax(x, dim=1)", TypeError, "Write axis= instead of dim=.$"),
        ("mg.roll(x, shifts=1, dims=0)", TypeError, "Write axis= instead of dims=. Write shift= instead of shifts=.$"),
        ("optim.AdamWConfig(lr=1, betas=(0, 0), eps=1)", TypeError, r"(?s)epsilon=.*beta1=.*step\(0.1"),
        ("mg.random.uniform(0, 1)", TypeError, "low=-1"),
        # A mistake that no hint covers keeps its own message.
        ("x.nothing", AttributeError, "'nothing'$"),
        ("mg.nothing", AttributeError, "'nothing'$"),
        ("x.sum(nothing=1)", TypeError, "'nothing'$"),
        ("x.sum(1, 'text')", mg.DTypeError, "^[^`]*$"),
        ("x.cumsum(0, keepdim=True)", TypeError, "'keepdim'$"),
    ],
)
def test_similar_mistakes_get_the_hint_and_unrelated_mistakes_do_not(code, error, message):
    with pytest.raises(error, match=message):
        exec(code, ours())


def test_a_hint_is_given_inside_a_transform_too():
    for transform in (mg.jit, mg.vmap, mg.grad):
        with pytest.raises(AttributeError, match="astype"):
            transform(lambda x: x.float())(mg.ones(2))


def test_a_numpy_function_with_no_derivative_gets_a_hint():
    with pytest.raises(mg.TapeError, match=r"call of np.percentile\. .*mg.quantile"):
        np.percentile(ours()["w"], 90)


def test_functional_call_warns_of_pytorchs_tuple_of_arguments():
    model, x = nn.Linear(3, 2), mg.ones((4, 3))
    with pytest.warns(UserWarning, match=r"Write x, not \(x,\)"):
        mg.functional_call(model, {}, (x,))
    assert mg.functional_call(nn.Linear(1, 2), {}, (1.0,)).shape == (2,)


def test_an_advised_function_is_still_itself():
    assert pickle.loads(pickle.dumps(mg.random.normal)) is mg.random.normal and F.relu is mg.relu


def tables():
    """Yield the Markdown of the table of hints, as the docs show it."""
    for section, group in itertools.groupby(advice.rows(), lambda row: row[0]):
        yield f"\n### {section}\n\n| If you type | Write instead | Note |\n|---|---|---|\n"
        for _, (name, *others), typed, line, note, _ in group:
            word = re.search(r"\w*\{\}\w*|$", typed)[0]
            also = f"The same goes for {', '.join(f'`{word.format(other)}`' for other in others)}. " if others else ""
            yield f"| `{typed.replace('{}', name)}` | `{line.replace('{}', name)}` | {(also + note).strip()} |\n"


def test_the_docs_hold_the_table():
    assert PAGE.read_text(encoding="utf-8").partition(MARK)[2] == "".join(tables())


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text(encoding="utf-8").partition(MARK)[0] + MARK + "".join(tables()), encoding="utf-8")
