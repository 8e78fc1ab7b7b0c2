"""Fitting the arguments of a PyTorch call to the real signature of a function in minigrad.

A keyword is renamed as the table of hints says, such as `dim` to `axis`. An argument that minigrad expects at another
position gets a keyword. An argument that minigrad lacks is dropped if it cannot change the numbers, and otherwise
stops the rule, which leaves a comment.
"""

from __future__ import annotations

import ast
import functools
import inspect
import re
from collections.abc import Sequence
from inspect import Parameter
from typing import Any, NamedTuple

import libcst as cst

from minigrad.porting import advice
from minigrad.porting.rewriter import names
from minigrad.porting.rewriter.program import CannotPort, Site
from minigrad.porting.rewriter.syntax import argument, literal

# PyTorch's parameters, for the functions where minigrad's have other names or another order, and for the exact rows of
# the table of hints. A tensor's method is listed as the function, with the tensor as `input`.
_PYTORCH_SIGNATURES = """
{sum mean prod nanmean nansum all any argmax argmin amax amin logsumexp}(input, dim, keepdim)
{cumsum cumprod squeeze unsqueeze softmax log_softmax count_nonzero}(input, dim)
{cat concat concatenate stack}(tensors, dim=0)
{chunk}(input, chunks, dim=0)
{tensor_split}(input, indices_or_sections, dim=0)
{unbind}(input, dim=0)
{argsort}(input, dim, descending, stable)
{clamp clip}(input, min, max)
{clamp_min}(input, min)
{clamp_max}(input, max)
{masked_fill}(input, mask, value)
{masked_select}(input, mask)
{index_select gather}(input, dim, index)
{take}(input, index)
{take_along_dim}(input, indices, dim)
{repeat_interleave}(input, repeats, dim)
{movedim moveaxis}(input, source, destination)
{swapaxes swapdims}(input, dim0, dim1)
{roll}(input, shifts, dims)
{diag tril triu}(input, diagonal)
{diagonal}(input, offset, dim1, dim2)
{nan_to_num}(input, nan, posinf, neginf)
{quantile}(input, q, dim, keepdim)
{pow}(input, exponent)
{lerp}(input, end, weight)
{linspace}(start, end, steps)
{full}(size, fill_value)
{copy_}(input, src)
{fill_}(input, value)
{normal_}(input, mean=0.0, std=1.0)
{uniform_}(input, a=0.0, b=1.0)
{new_full}(input, size, fill_value)
{randperm}(n)
{manual_seed}(seed)
{allclose}(input, other, rtol, atol, equal_nan)
{isclose}(input, other)
{cov}(input)
linalg.{norm vector_norm}(input, ord, dim, keepdim)
nn.{BCELoss BCEWithLogitsLoss}(weight, size_average, reduce, reduction, pos_weight)
nn.{CrossEntropyLoss NLLLoss}(weight, size_average, ignore_index, reduce, reduction, label_smoothing)
nn.{MSELoss L1Loss SmoothL1Loss KLDivLoss}(size_average, reduce, reduction)
nn.{Embedding}(num_embeddings, embedding_dim, padding_idx, max_norm)
nn.{Parameter}(data, requires_grad)
nn.functional.{binary_cross_entropy binary_cross_entropy_with_logits}(input, target, weight, size_average, reduce)
nn.functional.{cross_entropy nll_loss}(input, target, weight, size_average, ignore_index, reduce, reduction)
nn.functional.{mse_loss l1_loss smooth_l1_loss kl_div}(input, target, size_average, reduce, reduction)
nn.functional.{relu relu6 selu silu hardswish mish hardsigmoid}(input, inplace)
nn.functional.{elu}(input, alpha, inplace)
nn.functional.{leaky_relu}(input, negative_slope, inplace)
nn.functional.{dropout dropout2d}(input, p, training, inplace)
nn.functional.{gumbel_softmax}(logits, tau, hard, eps, dim)
optim.{LBFGS}(params, lr, max_iter, max_eval, tolerance_grad, tolerance_change, history_size)
"""
# These arguments do not change what is computed, and minigrad has no use for them.
_WITHOUT_EFFECT = {"non_blocking", "memory_format", "generator", "foreach", "fused", "capturable", "verbose", "layout"}
_WITHOUT_EFFECT |= {"num_workers", "pin_memory", "persistent_workers", "prefetch_factor", "worker_init_fn", "sorted"}
# An argument that minigrad lacks can also be dropped if it has this value.
_NEUTRAL_VALUES = {"padding_mode": "zeros", "antialias": False, "recurse": True, "sparse": False, "norm_type": 2}
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_RENAMED = [(theirs, ours) for theirs, ours in advice.renamed_keywords() if ours != "eps"]


class PyTorchSignature(NamedTuple):
    parameters: list[str]
    defaults: dict[str, str]  # as source code


@functools.cache
def pytorch_signatures() -> dict[str, PyTorchSignature]:
    """Return the listed signatures, by path."""
    found: dict[str, PyTorchSignature] = {}
    for home, functions, parameters in re.findall(r"(\S*)\{(.*)\}\((.*)\)", _PYTORCH_SIGNATURES):
        pairs = [parameter.partition("=") for parameter in parameters.split(", ")]
        signature = PyTorchSignature([name for name, *_ in pairs], {name: value for name, _, value in pairs if value})
        found |= {f"torch.{home}{function}": signature for function in functions.split()}
    return found


def keyword_of(arg: cst.Arg) -> str:
    return arg.keyword.value if arg.keyword else ""


def without_idle_arguments(site: Site, args: Sequence[cst.Arg]) -> list[cst.Arg]:
    """Return the arguments without those that have no effect on the numbers, such as `num_workers`."""
    for arg in args:
        if keyword_of(arg) in _WITHOUT_EFFECT:
            site.explain(f"minigrad has no use for {keyword_of(arg)}=.")
    return [arg for arg in args if keyword_of(arg) not in _WITHOUT_EFFECT]


def is_default(path: str, keyword: str, code: str) -> bool:
    """Return whether this source code is the default for a keyword of the function at `path` in minigrad."""
    parameter = inspect.signature(names.look_up(path)).parameters.get(keyword)
    return parameter is not None and parameter.default == ast.literal_eval(code)


@functools.cache
def _parameters(path: str) -> dict[str, Parameter]:
    try:
        return dict(inspect.signature(names.look_up(path)).parameters)
    except (TypeError, ValueError):  # It is not a function of Python's, so its arguments cannot be checked.
        return dict(inspect.signature(lambda *args, **kwargs: None).parameters)


def _our_keyword(keyword: str, parameters: dict[str, Parameter]) -> str:
    if keyword in parameters:
        return keyword
    # PyTorch may say `dim` for several axes too, as in `fft2`. So the row for `dims` also counts.
    renamed = [ours for theirs, ours in _RENAMED if theirs in (keyword, f"{keyword}s")]
    return next((ours for ours in renamed if ours in parameters), "")


def _with_reduction(named: list[tuple[str, cst.Arg]]) -> list[tuple[str, cst.Arg]]:
    """Turn a loss's old arguments `size_average` and `reduce` into the `reduction` that they stand for.

    "elementwise_mean" is an old name for the default reduction, so that argument is dropped.
    """
    old = {name: literal(arg.value) for name, arg in named if name in ("size_average", "reduce")}
    if ... in old.values():
        raise CannotPort('Replace size_average= and reduce= with reduction="mean", "sum" or "none".')
    kept = [(name, arg) for name, arg in named if name not in old and literal(arg.value) != "elementwise_mean"]
    if False not in old.values():
        return kept
    reduction = cst.SimpleString('"none"' if old.get("reduce") is False else '"sum"')
    return [*(pair for pair in kept if pair[0] != "reduction"), ("reduction", argument(reduction, "reduction"))]


def fit(site: Site, args: Sequence[cst.Arg], target: str) -> list[cst.Arg]:
    """Return the arguments of the site's call as the function at the path `target` in minigrad needs them."""
    parameters = _parameters(target)
    kinds = {parameter.kind for parameter in parameters.values()}
    ours = [name for name, parameter in parameters.items() if parameter.kind in _POSITIONAL]
    signature = pytorch_signatures().get(site.path)
    theirs = signature.parameters if signature and not any(arg.star == "*" for arg in args) else []
    name_at = dict(enumerate(theirs))
    named = [("" if arg.star else keyword_of(arg) or name_at.get(i, ""), arg) for i, arg in enumerate(args)]

    positional: list[cst.Arg] = []
    keywords: list[cst.Arg] = []
    for name, arg in _with_reduction(named):
        keyword = _our_keyword(name, parameters)
        next_parameter = ours[len(positional)] if len(positional) < len(ours) else ""
        # minigrad follows NumPy in calling its operands `a` or `x1`, so those can be matched only by position.
        is_operand = bool(next_parameter) and parameters[next_parameter].default is Parameter.empty
        is_operand = is_operand and not keyword and (not arg.keyword or name in ("input", "other", *theirs[:2]))
        if arg.star:
            (positional if arg.star == "*" else keywords).append(arg)
        elif not arg.keyword and not keywords and (not name or keyword == next_parameter != ""):
            positional.append(arg)
        elif is_operand or (name == "end" and next_parameter == "stop"):
            positional.append(cst.Arg(arg.value) if arg.keyword else arg)
        elif keyword or (Parameter.VAR_KEYWORD in kinds and arg.keyword):
            keywords.append(_with_keyword(site, arg, keyword or name))
        elif name == "inplace":
            site.explain("minigrad's functions have no inplace=.")
        elif literal(arg.value) is not None and literal(arg.value) != _NEUTRAL_VALUES.get(name):
            raise _lacks(target, name)

    if len(positional) > len(ours) and Parameter.VAR_POSITIONAL not in kinds and not any(arg.star for arg in args):
        raise CannotPort(f"{_short(target)} takes at most {len(ours)} arguments by position. Pass the rest by keyword.")
    return positional + keywords


def fit_keywords(site: Site, args: Sequence[cst.Arg], target: str) -> list[cst.Arg]:
    """Return these keyword arguments under the names that the function at `target` has for them."""
    fitted = []
    for arg in args:
        keyword = _our_keyword(keyword_of(arg), _parameters(target))
        if not keyword:
            raise _lacks(target, keyword_of(arg))
        fitted.append(_with_keyword(site, arg, keyword))
    return fitted


def _lacks(target: str, keyword: str) -> CannotPort:
    return CannotPort(f"{_short(target)} has no argument {keyword}=. Leave it out, or write what it does by hand.")


def _short(path: str) -> str:
    return path.replace("minigrad", "mg", 1)


def _with_keyword(site: Site, arg: cst.Arg, keyword: str) -> Any:
    if not arg.keyword:
        return argument(arg.value, keyword)
    if arg.keyword.value == keyword:
        return arg
    site.explain(f"Write {keyword}= instead of {arg.keyword.value}=.")
    return arg.with_changes(keyword=cst.Name(keyword))
