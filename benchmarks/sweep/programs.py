"""The cases for transforms and loops. Each is a short program of a kind that people write."""

from __future__ import annotations

from typing import Any

from benchmarks.sweep.cases import Case, between, definite, fixed, mask, normal, positive

POINTS = "keys features"
WEIGHTS = normal("features features", 0.1)


def _net(lib: Any, w: Any, x: Any) -> Any:
    return lib.tanh(lib.tanh(x @ w) @ w)


def _gradient_of_each_example(lib: Any, w: Any, xs: Any) -> Any:
    return lib.vmap(lambda x: lib.grad(lambda w: _net(lib, w, x).sum())(w))(xs)


def _mapped_einsum(lib: Any, w: Any, xs: Any) -> Any:
    return lib.vmap(lambda x: lib.einsum("im,iom->om", x, w))(xs)


def _logistic_hessian(lib: Any, w: Any, xs: Any) -> Any:
    return lib.hessian(lambda w: lib.F.softplus(xs @ w).sum())(w)


def _slopes_of_a_curve(lib: Any, p: Any, t: Any) -> Any:
    return lib.jacfwd(lambda p: p[0] * lib.exp(-p[1] * t) * lib.cos(p[2] * t + p[3]))(p)


def _recurrence(lib: Any, w: Any, xs: Any) -> Any:
    def advance(h: Any, x: Any) -> tuple[Any, Any]:
        h = lib.tanh(h @ w + x)
        return h, h

    return lib.scan(advance, xs[0], xs)[1]


def _square_roots(lib: Any, xs: Any) -> Any:
    """Heron's method, which takes a different number of iterations for each example."""

    def root(x: Any) -> Any:
        return lib.while_loop(lambda y: abs(y * y - x) > 1e-4 * x, lambda y: (y + x / y) / 2, x, max_steps=1000)

    return lib.vmap(root)(xs)


def _straight_through(lib: Any, x: Any) -> Any:
    rounded = lib.custom_vjp(lambda x: lib.round(x))
    rounded.defvjp(lambda x: (lib.round(x), None), lambda saved, g: (g,))
    return rounded(3 * x)


def _bounce(lib: Any, grid: Any, is_solid: Any) -> Any:
    """The boundary rule of a lattice Boltzmann simulation, and its streaming along each direction."""

    def advance(i: Any, grid: Any) -> Any:
        new = 0.9 * grid
        for k in range(9):
            new = lib.at(new)[:, :, k].set(lib.roll(lib.where(is_solid, grid[:, :, 8 - k], new[:, :, k]), k % 3 - 1, 0))
        return new

    return lib.fori_loop(0, 10, advance, grid)


def _exponential_steps(lib: Any, generator: Any, times: Any) -> Any:
    return lib.scan(lambda y, t: (lib.linalg.matrix_exp(t * generator) @ y, None), generator[0], times)[0]


def _implicit_steps(lib: Any, a: Any, times: Any) -> Any:
    return lib.scan(lambda y, t: (lib.linalg.solve(a + t * a.T, y) + t, None), a[0], times)[0]


def _gaussian_process(lib: Any, scales: Any, x: Any, y: Any) -> Any:
    """The negative log likelihood of a Gaussian process with a squared exponential kernel."""
    kernel = scales[0] * lib.exp(-((x[:, None] - x) ** 2) / scales[1]) + lib.diag(scales[2] + 0 * x)
    lower = lib.linalg.cholesky(kernel)
    whitened = lib.linalg.solve_triangular(lower, y[:, None], lower=True)
    return (whitened**2).sum() / 2 + lib.log(lib.diagonal(lower)).sum()


_EXAMPLES = fixed(normal(POINTS))
_TIMES = fixed(between(0, 0.1, "steps"))
_OBSERVED = fixed(normal("matrices"))
CASES = [
    Case("vmap", lambda lib, w, xs: lib.vmap(lambda x: _net(lib, w, x))(xs), WEIGHTS, POINTS),
    Case("vmap of einsum", _mapped_einsum, "features features channels", "side features channels"),
    Case("vmap of grad", _gradient_of_each_example, fixed(WEIGHTS), fixed(normal("steps features"))),
    Case("vmap of while_loop", _square_roots, between(0.1, 1000, "keys")),
    Case("grad of grad", lambda lib, w, xs: lib.grad(lambda xs: _net(lib, w, xs).sum())(xs), WEIGHTS, _EXAMPLES),
    Case("vjp", lambda lib, w, xs: lib.vjp(lambda xs: _net(lib, w, xs), xs)[1](xs)[0], fixed(WEIGHTS), _EXAMPLES),
    Case("jvp", lambda lib, w, xs: lib.jvp(lambda xs: _net(lib, w, xs), (xs,), (xs,))[1], fixed(WEIGHTS), _EXAMPLES),
    Case("jacobian", lambda lib, w, x: lib.jacobian(lambda x: _net(lib, w, x))(x), WEIGHTS, fixed(normal("features"))),
    Case("jacrev", lambda lib, w, x: lib.jacrev(lambda x: _net(lib, w, x)[:4])(x), WEIGHTS, fixed(normal("features"))),
    Case("jacfwd", _slopes_of_a_curve, fixed(positive("4")), fixed(between(0, 1, "keys"))),
    Case("hessian", _logistic_hessian, fixed(normal("steps", 0.1)), fixed(normal("keys steps"))),
    Case("scan", _recurrence, WEIGHTS, "steps batch features"),
    Case("cond", lambda lib, x: lib.cond(x.sum() > 0, lib.exp, lib.sin, x), "rows columns"),
    Case("remat", lambda lib, w, xs: lib.remat(lambda w, xs: _net(lib, w, xs))(w, xs), WEIGHTS, POINTS),
    Case("custom_vjp", _straight_through, "rows columns"),
    Case("at[].set in a loop", _bounce, fixed(normal("matrices steps 9")), mask("matrices steps")),
    Case("matrix_exp in a loop", _exponential_steps, "4 4", _TIMES),
    Case("solve in a loop", _implicit_steps, fixed(definite("side side")), _TIMES),
    Case("Gaussian process", _gaussian_process, positive("3"), _OBSERVED, _OBSERVED),
]
