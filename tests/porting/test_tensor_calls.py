"""A tensor's calls give PyTorch's values, shapes and dtypes after the port, and an array's calls are left alone."""

import inspect

import pytest

from minigrad.porting import advice
from tests.helpers import peer
from tests.porting.running import assert_same_numbers, ported

TENSORS = """
x, y = torch.from_numpy(values(4, 6)), torch.from_numpy(values(4, 6))
z = torch.from_numpy(values(2, 3, 4))
images = torch.from_numpy(values(2, 3, 4, 5))
v = torch.from_numpy(values(6))
a = x[:3, :3] + 4 * torch.eye(3)
p = torch.sigmoid(y)
mask = x > 0
idx = torch.tensor([[2, 0], [0, 1], [5, 3], [1, 4]])
rows = torch.tensor([3, 0, 2])
axis, n = 1, 2
"""
CALLS = {
    "shapes": """
        z.size(), z.size(-1), z.size()[1], z.size(dim=0), z.dim(), z.numel(), z.shape.numel(), torch.Size([2, 3])
        z.view(-1, 4), z.view(z.size(0), -1), z.view((6, 4)), z.view(*z.shape[:2], 2, 2), x.view_as(y.t())
        z.permute(2, 0, 1), z.permute((1, 0, 2)), torch.permute(z, (0, 2, 1)), z.movedim(0, 2), x.t(), torch.t(x)
        z.transpose(0, 1), x.transpose(0, 1), torch.transpose(z, -2, -1), z.transpose(dim0=1, dim1=2).contiguous()
        z.flatten(), z.flatten(1), torch.flatten(images, start_dim=2), images.flatten(1, 2), images.flatten(0, 1)
        images.flatten(-2), images.flatten(axis), images.flatten(-3, -2), (z + 1).exp().flatten(1)
        z.unflatten(2, (2, 2))
        x.unsqueeze(0), x.unsqueeze(dim=-1), torch.unsqueeze(x, 1), x[None, :, None].squeeze(2), x[None].squeeze(dim=0)
        v.expand(3, 6), v.expand(2, 3, -1), x[:, :1].expand(-1, 5), v.expand_as(x), v.expand(x.shape), v.expand((2, -1))
        v.repeat(2), x.repeat(2, 1), x.repeat(2, 1, 3), x.repeat((1, 2)), x.tile((2,)), x.repeat(*[1, 2])
        v.repeat_interleave(2), x.repeat_interleave(2, dim=1), torch.repeat_interleave(x, repeats=3, dim=0)
        x.split(3), x.split(4, dim=1), torch.split(x, [1, 2, 3], 1), x.split([n, 4], dim=-1), torch.split(x, n)
        x.chunk(2), x.chunk(3, dim=1), torch.chunk(x, chunks=2, dim=-1), x.unbind(), x.unbind(1), v.tensor_split(4)
        torch.cat([x, y]), torch.cat((x, y), 1), torch.cat([x, y], dim=-1), torch.stack([x, y], dim=2)
        torch.cat([torch.tensor([]), x], 0), torch.vstack([v, v]), torch.hstack([x, y]), torch.concat([x, y], axis=1)
        z.flip(0), z.flip(1, 2), torch.flip(z, dims=[2]), x.roll(1), x.roll(2, 1), torch.roll(x, shifts=1, dims=0)
        z.narrow(1, 1, 2), z.narrow(-1, -2, 2), z.select(2, 1), z.unfold(2, 2, 1), z.unfold(1, 2, 1), z.unfold(-2, 2, 2)
        torch.meshgrid(v, v[:2]), torch.meshgrid([v, v[:2]]), torch.meshgrid(v, v[:2], indexing="xy")
        x.tril(), x.triu(1), torch.tril(x, diagonal=-1), torch.diag(v, 1), z.diagonal(dim1=1, dim2=2), x.diag_embed()
    """,
    "picking": """
        x.gather(1, idx), torch.gather(x, dim=-1, index=idx), x.take_along_dim(idx, 1), x.take(rows)
        x.gather(0, rows[:, None]), x.gather(1, rows.unsqueeze(0)), torch.arange(7).chunk(3), v.chunk(4)
        x.index_select(1, rows), torch.index_select(x, dim=0, index=rows), x.masked_select(mask), x[mask.byte()]
        x.masked_fill(mask, -1), x.masked_fill(mask == 0, float("-inf")), x.where(mask, y), torch.where(mask, x, 0.5)
        x.scatter(1, idx, 7), x.scatter(-1, idx, y[:, :2]), x.t().scatter_add(0, idx.t(), y[:, :2].t())
        torch.zeros(4, 6, 1).scatter_(1, idx.unsqueeze(2), 1.0), x.index_add(0, rows, y[:3]), x.index_fill(1, rows, 2)
        z[0, :, rows[1:]], images[:, 1, :, [0, 2]], images[[1, 0], :, :, n], z[0, rows[1:], :], x.clone().resize_(2, 12)
        mask.nonzero(), torch.nonzero(v > 0), torch.nonzero(mask, as_tuple=True), torch.where(mask)
        torch.argwhere(mask)
    """,
    "reductions": """
        x.max(), torch.min(x), x.max(1), x.max(1)[0], x.min(dim=0)[1], torch.max(x, 1).values, x.max(axis).indices
        x.max(1, keepdim=True)[0], torch.max(x, 0, True), x.max(axis=1), torch.max(x, y), x.min(y), x.exp().max(-1)
        x.amax(1), z.amin((0, 2), keepdim=True), x.argmax(), x.argmax(1, True), torch.argmin(x, dim=0)
        x.sort(), x.sort(0)[0], torch.sort(x, dim=1, descending=True), x.argsort(0, True), v.sort().indices
        x.topk(2), x.topk(2, 0), x.topk(3, 1, True, True)[1], torch.topk(x, k=2, dim=1, largest=False), v.topk(1).values
        x.std(), x.var(1), torch.std(x, dim=0, keepdim=True), x.var(unbiased=False), x.std(False), x.std(1, False, True)
        x.var(correction=2), x.std(axis=0), torch.std_mean(x, 1), x.var(dim=(0, 1), unbiased=n > 5)
        x.median(), x.median(1), torch.median(x, dim=0, keepdim=True).values, x.quantile(0.3, 1)
        x.sum(1, True), x.mean(dim=(0, 1)), torch.sum(x, dim=1, keepdim=True), x.prod(0), mask.sum(), mask.any(1, True)
        x.cumsum(dim=1), torch.cumprod(x, 0), x.logsumexp(1, True), torch.logsumexp(x, dim=0), mask.count_nonzero(1)
        z.norm(), x.norm(1), x.norm(2, 1), torch.norm(x, p=2), x.norm(dim=0, keepdim=True), torch.norm(z, "fro", (1, 2))
        torch.linalg.norm(x, dim=1), torch.linalg.vector_norm(x, 1, 0), torch.dist(x, y), torch.cdist(z, z[:, :2] + 1)
        torch.unique(idx), idx.unique(return_counts=True), torch.unique(idx, True, True), rows.bincount()
        torch.bucketize(idx, torch.arange(4), right=True), torch.searchsorted(torch.arange(4), idx), torch.svd(x)[1]
        torch.equal(x, x), x.equal(y), torch.allclose(x, y), torch.cov(x), torch.bucketize(x, v.sort()[0])
    """,
    "arithmetic": """
        x.add(y).mul(2), x.sub(y, alpha=2).pow(2), 1 - x.sub(y), x.neg().pow(2), x.mul(y + 1).div(y - 9), 2 ** x.neg()
        torch.add(x, 1).sum(), torch.mul(x, y), torch.div(idx, 2, rounding_mode="floor"), torch.pow(p, exponent=3)
        torch.div(idx - 3, 2, rounding_mode="trunc"), x.fmod(0.7), x.remainder(0.7), p.rsqrt(), p.logit()
        x.lerp(y, 0.3)
        x.addcmul(y, p, value=2), torch.addcdiv(x, y, p), x.eq(x).sum(), x.gt(0).float().mean(), x.le(y) & x.ne(y)
        x.clamp(-1, 1), x.clamp(min=0), torch.clamp(x, max=0.5), x.clamp_min(0.1), x.clamp_max(0), x.clip(0, 1)
        x.mm(y.t()), torch.matmul(x + 1, y.T), z.bmm(z.mT), x.mv(v), torch.addmm(v[:4], x, y.t()), v.dot(v), v.outer(v)
        a.inverse(), a.det(), torch.einsum("ij,kj->ik", [x, y]), torch.cross(a, a.t(), dim=0), torch.trace(a)
        x.softmax(1), torch.softmax(x, dim=0), x.log_softmax(-1), F.softmax(z, dim=1), p.log2(), x.tan(), x.isnan()
        torch.nan_to_num(x.log(), 3.0), mask.logical_not(), F.mish(x), F.hardtanh(x), F.softsign(x), F.hardsigmoid(x)
        F.normalize(x, dim=0), F.cosine_similarity(x, y, dim=0), F.pairwise_distance(x, y), F.relu(x + 1, True)
        F.mse_loss(x, y, size_average=False), F.l1_loss(x, y, reduce=False), F.cross_entropy(x, idx[:, 0], None, False)
        nn.LogSigmoid()(x), nn.CosineSimilarity(dim=0)(x, y), nn.ReflectionPad2d(1)(images), torch.selu(x)
        nn.ZeroPad2d((1, 0, 2, 0))(images), nn.UpsamplingBilinear2d(scale_factor=2)(images), torch.isclose(x, y)
        torch.spmm(torch.sparse_coo_tensor(idx.t(), v[:4], (6, 6)), x.t())
        torch.autograd.functional.jacobian(F.gelu, v)
        torch.fft.rfft(x, dim=0).abs().std(), torch.fft.fft2(z, dim=(0, 1)).real, torch.fft.fftshift(x, dim=1)
        nn.L1Loss(reduction="elementwise_mean")(x, y), torch.func.jacrev(torch.sin)(v)
        nn.MSELoss(size_average=False)(x, y), nn.Softmax(dim=0)(x), nn.Flatten(start_dim=0)(z), nn.Tanh()(input=x)
    """,
    "making": """
        torch.zeros(2, 3), torch.ones((2, 3), dtype=torch.long), torch.zeros(size=(2,)), torch.ones(*z.shape)
        torch.ones(3)
        torch.full((2,), 3.0), torch.arange(0, 1, 0.25), torch.arange(start=1, end=4), torch.linspace(0, 1, steps=4)
        torch.Tensor([1, 2]), torch.FloatTensor(np.ones(2)), torch.LongTensor([[1, 2]]), torch.Tensor(2, 3).fill_(1)
        torch.tensor([[v[:1], 2.0]]), torch.tensor([row[:1] for row in x]), x.clone().fill_diagonal_(3)
        torch.FloatTensor(n).zero_(), torch.tensor([v[:1], v[1:2]]), torch.as_tensor([1.0], dtype=torch.double)
        x.new_zeros(2, 3), idx.new_ones((2,)), x.new_full((2,), 4), idx.new_tensor([1.0]), x.data.new(2, 2).zero_()
        x.long(), idx.float(), x.double(), x.type(torch.LongTensor), x.to(torch.float64), idx.to(x), idx.type_as(x)
        x.to("cpu", torch.int32), x.to(dtype=idx.dtype, device=x.device), x.cpu().numpy(), x.clone(), x.bool()
        torch.rand(2, 3).shape, torch.randn_like(x).shape, torch.randint(5, (2,)).shape, torch.randint(1, 2, size=(3,))
        torch.normal(x, 1e-9), torch.normal(2, 1e-9, size=(2,)), torch.randperm(4).sum(), torch.bernoulli(mask.float())
        torch.multinomial(torch.eye(3), 1), torch.eye(3).multinomial(2, True), torch.multinomial(torch.ones(3), 3).sum()
        f"{x.gt(0).float().mean():.2f}" == "0.50", nn.utils.rnn.pad_sequence([x, y[:2]], padding_value=1)
    """,
}


@pytest.mark.parametrize("kind", CALLS)
def test_a_call_gives_pytorchs_result(kind):
    assert_same_numbers(TENSORS + "".join(f"show({line.strip()})\n" for line in CALLS[kind].strip().splitlines()))


def test_walking_through_a_models_layers():
    assert_same_numbers("""
        net, h, seen = nn.Sequential(nn.Tanh(), nn.ReLU()), torch.tensor([-1.0, 2.0]), []
        for name, layer in net._modules.items():
            h = layer(h)
            seen.append(h[0])
        show(seen, len(net._modules))
    """)


def test_a_changed_default_dtype():
    assert_same_numbers("""
        torch.set_default_dtype(torch.double)
        try:
            show(torch.Tensor([1]), torch.Tensor(2).zero_(), torch.FloatTensor(2).zero_(), torch.ones(1))
        finally:
            torch.set_default_dtype(torch.float)
    """)


def test_writes_in_place_reach_every_holder_of_the_tensor():
    assert_same_numbers("""
        x, y = torch.from_numpy(values(3, 4)) * 2, torch.from_numpy(values(3, 4))
        same = x
        x.add_(y).mul_(2).clamp_(-3, 3)
        x[0].zero_()
        x[1] = 5
        x[:, 2].sub_(1)
        x.masked_fill_(y > 1, 9)
        show(same)
        weights = [x, y * 3]
        for w in weights:
            w -= 0.5 * y
        def halve(t):
            t /= 2
        halve(x)
        show(same, weights)
        flat = x.view(-1)
        flat += 1
        x -= y
        show(same, flat)
        x.unsqueeze_(0)
        layer = nn.Linear(4, 3)
        layer.weight.data.copy_(y)
        layer.weight.data[0] = 1
        layer.weight.data[1].fill_(2)
        layer.weight.data *= y > 0
        layer.bias.data = y[:, 0]
        layer.bias.detach().mul_(3)
        with torch.no_grad():
            layer.bias[1:] += 1
        show(x, layer.weight, layer.bias)
        nn.init.constant_(layer.bias.data, 4)
        show(layer.bias)
    """)


def test_writes_on_the_tape_keep_their_gradients():
    assert_same_numbers("""
        w = torch.tensor(values(3, 4), requires_grad=True)
        outputs = torch.zeros(3, 2, 4)
        for t in range(3):
            outputs[t][0] = w[t] ** 2
            outputs[t, 1] += w[t]
        h = outputs * 2
        h[0] = 0
        h.masked_fill_(h > 1, -1)
        h.mul_(3)
        F.relu(h, inplace=True)
        h.sum().backward()
        show(h, w.grad)
    """)


def test_a_call_whose_result_is_needed_twice_runs_once():
    assert_same_numbers("""
        calls = []
        def scores():
            calls.append(1)
            return torch.from_numpy(values(2, 3, 4))
        best, where = scores().max(1)
        flat = [scores().flatten(1) for _ in range(2)]
        _, chosen = torch.max(scores(), 2)
        pair = scores().min(0)
        show(best, where, flat, chosen, pair.indices, len(calls))
    """)


def test_the_methods_of_arrays_and_data_frames_stay_as_they_are():
    source = """
import pandas as pd
def spread(table):
    return table.std(0)
class Scaler:
    def __init__(self, data):
        self.data = np.asarray(data)
    def largest(self):
        return self.data.max(1)[0]
frame = pd.read_csv("table.csv")
array = torch.ones(2, 3).numpy()
print(spread(frame[["a", "b"]]), frame.groupby("a").size(), frame.a.median(), frame.values.var(), frame.add(1))
print(array.transpose(0, 1), array.repeat(2, 1), array.nonzero(), np.split(array, 2))
print((array + 1).min(0), "a b".split(" "))
for row in array:
    print(row.std())
"""
    assert ported(source).endswith(source.replace("torch.ones(2, 3)", "mg.ones((2, 3))"))


def test_a_variable_changes_kind_as_the_program_goes_on():
    assert_same_numbers("""
        x = np.array(values(3, 4))
        show(x.std(), x.max(1)[0])
        x = torch.tensor(x)
        show(x.std(), x.max(1)[0])
        x = x.numpy()
        show(x.std(), x.max(1)[0])

        class Holder:
            def __init__(self, data):
                self.data = data
                self.data = torch.from_numpy(self.data)
            def rows(self):
                return [row for row in self.data]
        def outer(holder):
            return inner(holder.rows()[0])
        def inner(row):
            return row.var()
        def from_its_use(unknown):
            spread = unknown.std()
            return spread + unknown.unsqueeze(0)
        mixed = {"array": x, "tensor": torch.tensor(x)}
        show(mixed["array"].std(), mixed["tensor"].std(), torch.logspace(0, 2, 3))
        seen, layer = {}, nn.Identity()
        def hook(module, inputs, output):
            seen["output"] = output.detach()
        layer.register_forward_hook(hook)
        layer(torch.arange(3.0))
        show(seen["output"].std())
        show(outer(Holder(x)), list(map(from_its_use, [torch.arange(3.0)])))
    """)


@pytest.mark.parametrize(
    "call", ["x.std()", "x.max(1)[0]", "x.repeat(2, 1)", "x.transpose(0, 1)", "x.nonzero()", "x.split(n)", "x.median()"]
)
def test_a_call_that_may_or_may_not_be_a_tensors_stays_and_gets_a_comment(call):
    port = ported(f"def f(x, n):\n    return {call}\n")
    assert port.endswith(f"    return {call}\n") and "# PORT: If `x` is a tensor" in port


def test_a_function_that_gets_both_tensors_and_arrays_gets_a_comment():
    assert "# PORT:" in ported("def f(x):\n    return x.std()\nf(torch.ones(2))\nf(np.ones(2))\n")


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("a = np.ones(3)\nt = torch.from_numpy(a)\na += 1", "shares memory"),
        ("a = np.ones(3)\nt = torch.from_numpy(a)\nnp.add(a, 1, out=a)", "shares memory"),
        ("t = torch.ones(3)\na = t.numpy()\nt.add_(1)", "shares memory"),
        ("m = nn.Linear(1, 1)\nfor w in m.state_dict().values():\n    w.zero_()", "shares memory"),
        ("w = torch.ones(1, requires_grad=True)\nhistory = []\nhistory.append(w.detach())", "it is a copy"),
        ("def f(h):\n    h[0] = nn.Linear(1, 1)(h)\nf(torch.ones(1))", "only the variable"),
        ("x = torch.ones(2)\ny = F.relu(x, inplace=True) + x", "also overwrites"),
        ("nn.Sequential(nn.ReLU(True))", "overwrites the input"),
        ("w = torch.ones(2)\nseen = []\nseen.append(w[0])\nw += 1", "single element is a copy"),
        (
            "net, h, seen = nn.Sequential(nn.Linear(1, 1), nn.ReLU(True)), torch.ones(1), {}\n"
            "for i, layer in enumerate(net):\n    h = layer(h)\n    seen[i] = h",
            "collected just before",
        ),
        ("nn.Sequential()._modules['a'] = nn.ReLU()", "setattr"),
        ("F.softmax(torch.ones(2, 2, 2))", "With no axis"),
        ("torch.ones(2, 2).gather(0, index)", "size 1"),
        ("h = nn.Linear(1, 1)(x)\nskip = h\nh += 1\nprint(skip)", "only the variable"),
        ("relu = nn.ReLU(inplace=True)\nh = torch.ones(1)\nh = h + relu(h)", "also overwrites"),
        ("class M(nn.Module):\n    def __init__(self):\n        self.all = [nn.Linear(1, 1)]", "plain list"),
        ("nn.Conv3d(1, 1, 1)", "no `torch.nn.Conv3d`"),
        ("nn.Embedding(3, 2, max_norm=1)", "no argument max_norm="),
        ("torch.ones(2).kthvalue(1)", "no `.kthvalue`"),
        ("torch.ones(2).register_hook(print)", "custom_op"),
        ("torch.sum(torch.ones(2), out=y)", "no argument out="),
        ("map(torch.std, [])", "without being called"),
        ("def f(x, reduce=torch.std):\n    return reduce(x)", "the only function"),
        ("torch.ones(2, 2)[[[0], [1]]]", "list of lists"),
        ("torch.seed()", "no `torch.seed`"),
        ("import torchvision", "mg.data"),
        ("import pytorch_lightning as pl", "training loop"),
    ],
)
def test_what_cannot_be_ported_safely_gets_a_comment(source, words):
    port = ported(source + "\n")
    assert "# PORT:" in port and words.lower() in " ".join(port.replace("#  ", "").lower().split())


def test_every_exact_row_of_the_table_is_what_the_port_writes():
    setup = "x = y = z = a = v = p = mask = idx = rows = torch.ones(1)\nmodel, device = nn.ReLU(), x.device\n"
    hints = [hint for hint in advice.HINTS if hint.is_exact]
    lines = ported(
        setup + "".join(f"result = {hint.foreign_code}\n".replace("np.", "torch.") for hint in hints)
    ).splitlines()
    results = [line.removeprefix("result = ") for line in lines if line.startswith("result = ")]
    # The port of `chunk` also allows for pieces that are not equal.
    different = {hint.foreign_code: result for hint, result in zip(hints, results, strict=True) if result != hint.line}
    assert different.keys() <= {"x.chunk(2, dim=0)"}


def test_every_shared_layer_and_function_takes_its_arguments_in_a_known_order():
    """An argument is left at its position only if minigrad's parameter there is PyTorch's."""
    torch = peer("torch")
    ported("")
    from minigrad.porting.rewriter import names, signatures

    def positional(function):
        parameters = inspect.signature(function).parameters.values()
        return [p.name.replace("axis", "dim") for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]

    for home in (torch.nn, torch.nn.functional, torch.nn.init, torch.optim, torch.distributions):
        for name, theirs in vars(home).items():
            path = f"{home.__name__}.{name}"
            if (
                name[0] == "_"
                or name in ("Tensor", "Distribution")
                or not names.counterpart(path)
                or not (inspect.isclass(theirs) or inspect.isfunction(theirs))
            ):
                continue
            listed = signatures.pytorch_signatures().get(path)
            ours = listed.parameters if listed else positional(names.look_up(names.counterpart(path)))
            pairs = [pair for pair in zip(ours, positional(theirs)) if pair[0] not in ("x", "function")]
            assert all(a.replace("axis", "dim") == b for a, b in pairs if b not in ("device", "dtype")), path
