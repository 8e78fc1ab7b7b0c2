"""Small training programs give PyTorch's numbers after the port."""

import textwrap

import pytest

from tests.porting.running import assert_same_numbers, ported

SETUP = """
x, y = torch.from_numpy(values(12, 4)), torch.from_numpy(values(12, 2))
model = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 2))
started(model)
def loss_of(rows=slice(None)):
    return F.mse_loss(model(x[rows]), y[rows])
"""
SHOW = "show(list(model.parameters()))\n"


def assert_trains_alike(source, comments=0):
    return assert_same_numbers(SETUP + textwrap.dedent(source) + SHOW, comments)


def test_a_classifier_with_a_data_set_and_an_evaluation():
    port = assert_same_numbers("""
        from torch.utils.data import DataLoader, Dataset
        device = torch.device("cuda" if torch.cuda.is_available() and False else "cpu")
        torch.backends.cudnn.deterministic = True
        if torch.cuda.is_available():
            torch.cuda.manual_seed_all(0)

        class Images(Dataset):
            def __init__(self):
                self.images = values(10, 1, 6, 6)
            def __len__(self):
                return 10
            def __getitem__(self, i):
                return self.images[i], i % 3

        class Net(nn.Module):
            def __init__(self):
                super(Net, self).__init__()
                self.conv, self.norm, self.head = nn.Conv2d(1, 2, 3, bias=False), nn.BatchNorm2d(2), nn.Linear(8, 3)
            def forward(self, x):
                x = F.max_pool2d(F.relu(self.norm(self.conv(x))), 2)
                return F.log_softmax(self.head(x.view(x.size(0), -1)), dim=1)

        def run(model, loader, optimizer, phase):
            model.train(phase == "train")
            right = 0
            for step, (images, labels) in enumerate(loader):
                images, labels = images.to(device), labels.to(device, non_blocking=True)
                optimizer.zero_grad()
                with torch.set_grad_enabled(phase == "train"):
                    output = model(images)
                    loss = F.nll_loss(output, labels)
                    if phase == "train":
                        loss.backward()
                        optimizer.step()
                _, predicted = torch.max(output.data, 1)
                right += predicted.eq(labels.view_as(predicted)).sum().item()
                show(loss, images.std())
            return right

        net = Net().to(device)
        show(str(device) == device.type == next(net.parameters()).device.type)
        started(net)
        optimizer = optim.Adam(net.parameters(), lr=0.01, weight_decay=0.1)
        for phase in ["train", "test"] * 2:
            show(run(net, DataLoader(Images(), 4, False, num_workers=0), optimizer, phase))
    """)
    assert "grads = loss.backward()\n" in port and "optimizer.step(grads)" in port and "global" not in port


LOOPS = {
    "cleared last": """
        for _ in range(3):
            loss_of().backward()
            opt.step()
            model.zero_grad()
    """,
    "never cleared": """
        for _ in range(3):
            loss_of().backward()
            opt.step()
    """,
    "interrupted": """
        for i in range(3):
            try:
                loss_of().backward()
                1 / i
                opt.step()
                opt.zero_grad()
            except ZeroDivisionError:
                pass
    """,
    "two losses": """
        for _ in range(3):
            opt.zero_grad()
            loss_of(slice(6)).backward()
            loss_of(slice(6, 12)).backward()
            opt.step()
    """,
    "accumulated across epochs": """
        def epoch():
            for i in range(5):
                (loss_of(slice(i, i + 3)) / 2).backward()
                if i % 2 == 0:
                    continue
                opt.step(); opt.zero_grad()
        epoch()
        epoch()
    """,
    "split among methods": """
        class Trainer:
            def __init__(self, optimizer):
                self.optimizer = optimizer
            def differentiate(self):
                \"\"\"Fill the gradients.\"\"\"
                self.optimizer.zero_grad()
                loss_of().backward()
            def update(self):
                self.optimizer.step()
        trainer = Trainer(opt)
        for _ in range(3):
            trainer.differentiate()
            trainer.update()
    """,
    "clipped by a constant": """
        for _ in range(3):
            opt.zero_grad()
            loss_of().backward()
            nn.utils.clip_grad_norm_(model.parameters(), max_norm=0.1)
            opt.step()
    """,
    "clipped at times": """
        for i in range(4):
            opt.zero_grad()
            loss_of().backward()
            if i % 2:
                show(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1 * i))
            opt.step()
    """,
    "clipped in part": """
        for i in range(3):
            opt.zero_grad()
            loss_of().backward()
            nn.utils.clip_grad_norm_(model[0].parameters(), 0.01)
            nn.utils.clip_grad_value_(model[2].parameters(), 0.02)
            opt.step()
    """,
    "gradients edited": """
        for _ in range(3):
            opt.zero_grad()
            loss_of().backward()
            for p in model.parameters():
                if p.grad is not None:
                    p.grad.data.clamp_(-0.1, 0.1)
                    p.grad *= 2
                    p.grad[0] = 0
            show(model[0].weight.grad.norm())
            opt.step()
    """,
    "gradients assigned": """
        for _ in range(3):
            for p, g in zip(model.parameters(), torch.autograd.grad(loss_of(), list(model.parameters()))):
                p.grad = g.sign()
            opt.step()
    """,
    "updated by hand": """
        def descend(parameters, lr):
            with torch.no_grad():
                for p in parameters:
                    p -= lr * p.grad
                    p.grad.zero_()
        for _ in range(2):
            loss_of().backward()
            descend(model.parameters(), 0.1)
        for _ in range(2):
            for p in model.parameters():
                p.grad = None
            loss_of().backward()
            for p in model.parameters():
                p.data.add_(p.grad.data, alpha=-0.1)
    """,
    "cleared in one of two ways": """
        def train(params=None, optimizer=None):
            for _ in range(3):
                loss = loss_of()
                if optimizer is not None:
                    optimizer.zero_grad()
                elif params is not None and params[0].grad is not None:
                    for p in params:
                        p.grad.data.zero_()
                loss.backward()
                if optimizer is None:
                    for p in params:
                        p.data -= 0.1 * p.grad
                else:
                    optimizer.step()
        train(nn.ParameterList(model.parameters()))
        train(optimizer=opt)
    """,
    "with either kind of scheduler": """
        def train(optimizer, scheduler):
            for _ in range(3):
                optimizer.zero_grad(); loss_of().backward(); optimizer.step()
                if isinstance(scheduler, optim.lr_scheduler.ReduceLROnPlateau):
                    scheduler.step(1.0)
                else:
                    scheduler.step()
        train(opt, optim.lr_scheduler.ExponentialLR(opt, 0.5))
        other = optim.SGD(model.parameters(), 0.1)
        train(other, optim.lr_scheduler.ReduceLROnPlateau(other, patience=0))
    """,
    "with a scaler": """
        scaler = torch.amp.GradScaler("cpu")
        for _ in range(3):
            opt.zero_grad()
            with torch.autocast("cpu", enabled=False):
                loss = loss_of()
            scaler.scale(loss).backward()
            scaler.unscale_(opt)
            scaler.step(opt)
            scaler.update()
    """,
    "rate set by hand": """
        for i in range(3):
            for group in opt.param_groups:
                group["lr"] *= 0.5
            show(opt.param_groups[0]["lr"])
            opt.zero_grad(); loss_of().backward(); opt.step()
    """,
}


@pytest.mark.parametrize("loop", LOOPS)
def test_gradients_reach_the_step_as_in_pytorch(loop):
    assert_trains_alike("opt = optim.SGD(model.parameters(), 0.1, momentum=0.5)\n" + textwrap.dedent(LOOPS[loop]))


ORDERS = {
    "as in a GAN": "a.zero_grad(); f().backward(); g().backward(); a.step(); b.zero_grad(); g().backward(); b.step()",
    "interleaved": "a.zero_grad(); f().backward(); b.zero_grad(); g().backward(); a.step(); b.step()",
    "leaking": "f().backward(); a.step(); a.zero_grad(); g().backward(); b.step(); b.zero_grad()",
    "by module": "first.zero_grad(); f().backward(); last.zero_grad(); g().backward(); a.step(); b.step()",
    "one forgotten": "a.zero_grad(); f().backward(); a.step(); b.step()",
}


@pytest.mark.parametrize("order", ORDERS)
def test_each_of_two_optimizers_gets_its_own_gradients(order):
    lines = "\n            ".join(ORDERS[order].split("; "))
    assert_trains_alike(f"""
        first, last = nn.Linear(4, 5), nn.Linear(5, 2)
        model = nn.Sequential(first, last)
        started(model)
        a, b = optim.SGD(first.parameters(), 0.1), optim.SGD(last.parameters(), 0.1)
        f, g = lambda: loss_of(slice(6)), lambda: loss_of(slice(6, 12))
        for _ in range(3):
            {lines}
    """)


def test_two_optimizers_from_one_function_are_told_apart():
    assert_trains_alike("""
        def descent(layer):
            return optim.SGD(layer.parameters(), 0.1)
        a, b = descent(model[0]), descent(model[2])
        for _ in range(3):
            loss_of(slice(6)).backward(); a.step(); a.zero_grad()
            loss_of(slice(6, 12)).backward(); b.step(); b.zero_grad()
    """)


def test_an_update_that_is_either_an_optimizer_or_a_function():
    assert_trains_alike("""
        def by_hand():
            first, second = model[0].weight, model[0].bias
            first.data -= 0.1 * first.grad
            first.grad.zero_()
            second.data -= 0.1 * second.grad
            second.grad.zero_()
        def train(updater):
            for _ in range(2):
                if isinstance(updater, torch.optim.Optimizer):
                    updater.zero_grad()
                    loss_of().backward()
                    updater.step()
                else:
                    loss_of().backward()
                    updater()
        train(by_hand)
        train(optim.SGD(model.parameters(), 0.1))
    """)


def test_tensors_that_are_updated_by_hand_accumulate_unless_they_are_cleared():
    assert_same_numbers("""
        w, b = torch.tensor(values(3), requires_grad=True), torch.zeros(1, requires_grad=True)
        for _ in range(3):
            h = w * 2 + b
            h.retain_grad()
            ((h - 1) ** 2).sum().backward()
            w.data -= 0.01 * w.grad.data
            b.data = b.data - 0.01 * b.grad
            if w.grad is not None:
                w.grad.data.zero_()
            show(w, b, h.grad)
    """)


@pytest.mark.parametrize(
    "making",
    [
        "RMSprop(model.parameters())",
        "AdamW(model.parameters(), 0.01, (0.8, 0.9), foreach=False)",
        "Adadelta(model.parameters())",
        "Adagrad(model.parameters(), lr=0.1, weight_decay=0.1, eps=1e-3)",
        "Adamax(model.parameters(), betas=(0.5, 0.9))",
        "NAdam(model.parameters())",
        "RAdam(model.parameters(), 0.1)",
        "Adam([{'params': model[0].parameters(), 'lr': 0.1}, {'params': model[2].weight, 'eps': 1}], lr=0.01)",
        "RMSprop([{'params': model[0].parameters()}, {'params': model[2].parameters(), 'alpha': 0.5}])",
        "SGD(groups, momentum=0.5)",
    ],
)
def test_an_optimizer_takes_pytorchs_steps(making):
    assert_trains_alike(f"""
        groups = [{{"params": model[0].parameters(), "lr": 0.1}},
                  {{"params": [model[2].bias], "lr": 0.3, "weight_decay": 0.5}}]
        opt = optim.{making}
        for _ in range(4):
            opt.zero_grad()
            loss_of().backward()
            opt.step()
    """)


STEPPING = {
    "by batch": "for i in range(6):\n    update()\n    opt.step()\n    scheduler.step()\n",
    "by epoch": "for epoch in range(6):\n    for i in range(2):\n        update()\n        opt.step()\n"
    "    scheduler.step()\n    show(scheduler.get_last_lr()[0])\n",
    "at times": "def train(optimizer, schedule):\n    for i in range(4):\n        if i != 1:\n"
    "            schedule.step()\n        update()\n        optimizer.step()\n"
    "train(opt, scheduler)\ntrain(opt, scheduler)\n",
}


@pytest.mark.parametrize("stepping", STEPPING)
@pytest.mark.parametrize(
    "making",
    [
        "StepLR(opt, step_size=2, gamma=0.5)",
        "MultiStepLR(opt, [1, 4])",
        "ExponentialLR(opt, 0.7)",
        "LambdaLR(opt, lr_lambda=lambda t: 1 / (t + 2))",
        "LinearLR(opt, total_iters=3)",
        "ConstantLR(opt)",
        "CosineAnnealingWarmRestarts(opt, 2, eta_min=0.01)",
        "OneCycleLR(opt, 0.2, epochs=4, steps_per_epoch=2, cycle_momentum=False)",
    ],
)
def test_a_scheduler_gives_pytorchs_rates_however_it_is_stepped(making, stepping):
    setup = f"opt = optim.SGD(model.parameters(), 0.1)\nscheduler = optim.lr_scheduler.{making}\n"
    assert_trains_alike(setup + "def update():\n    opt.zero_grad()\n    loss_of().backward()\n" + STEPPING[stepping])


def test_cosine_and_plateau_schedulers():
    assert_trains_alike("""
        from torch.optim.lr_scheduler import CosineAnnealingLR, ReduceLROnPlateau
        def train(epochs):
            opt = optim.SGD(model.parameters(), 0.1)
            scheduler = CosineAnnealingLR(opt, T_max=epochs)
            for epoch in range(1, epochs + 1):
                opt.zero_grad(); loss_of().backward(); opt.step()
                scheduler.step()
        train(4)
        opt = optim.SGD(model.parameters(), 0.1)
        plateau = ReduceLROnPlateau(opt, "max", patience=1)
        for epoch in range(5):
            opt.zero_grad(); loss_of().backward(); opt.step()
            plateau.step(loss_of())
            show(opt.param_groups[0]["lr"])
    """)


def test_weights_and_checkpoints_are_saved_and_loaded(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert_trains_alike("""
        opt = optim.Adam(model.parameters(), 0.1)
        def update():
            opt.zero_grad()
            loss_of().backward()
            opt.step()
        torch.save(model.state_dict(), "start.pt")
        update()
        torch.save({"epoch": 1, "model": model.state_dict(), "opt": opt.state_dict(), "loss": loss_of()}, "run.pt")
        update()
        model.load_state_dict(torch.load("start.pt", map_location="cpu"))
        show(loss_of())
        checkpoint = torch.load("run.pt")
        model.load_state_dict(checkpoint["model"])
        opt.load_state_dict(checkpoint["opt"])
        show(checkpoint["epoch"])
        best = {"model": copy.deepcopy(model.state_dict()), "epoch": 2}
        update()
        show(loss_of())
        torch.save(best, "best.pt")
        model.load_state_dict(torch.load("best.pt")["model"])
    """)


def test_a_checkpoint_of_two_models_passes_through_functions(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert_trains_alike("""
        other = copy.deepcopy(model)
        a, b = optim.Adam(model.parameters(), 0.1), optim.Adam(other.parameters(), 0.2)
        def update():
            a.zero_grad(); b.zero_grad()
            (model(x) * other(x)).mean().backward()
            a.step(); b.step()
        def store(state):
            torch.save(state, "run.pt")
        def restore(state):
            model.load_state_dict(state["model"]); other.load_state_dict(state["other"])
            a.load_state_dict(state["a"]); b.load_state_dict(state["b"])
        update()
        store({"model": model.state_dict(), "other": other.state_dict(), "a": a.state_dict(), "b": b.state_dict()})
        weights = copy.deepcopy(other.state_dict())
        update()
        torch.save(weights, "best.pt")
        restore(torch.load("run.pt"))
        update()
        show(other(x))
        other.load_state_dict(torch.load("best.pt"))
        show(other(x))
    """)


def test_parameters_in_a_list_and_the_gradients_of_results():
    assert_same_numbers("""
        generator = torch.Generator().manual_seed(1)
        w, b = torch.from_numpy(values(3, 3)) * 0.1, torch.randn(3, generator=generator) * 0
        parameters = [w, b]
        for p in parameters:
            p.requires_grad = True
        for _ in range(2):
            first = w.tanh() + b
            total = torch.zeros(3, 3)
            total.add_(first * first)
            for p in parameters:
                p.grad = None
            for t in [first, total]:
                t.retain_grad()
            total.sum().backward()
            for p in parameters:
                p.data += -0.1 * p.grad
            show(w, b, first.grad, total.grad)
    """)


def test_a_random_sampler_becomes_a_shuffled_subset():
    assert_same_numbers("""
        from torch.utils.data import DataLoader, TensorDataset
        from torch.utils.data.sampler import SubsetRandomSampler
        sampler = SubsetRandomSampler([1, 4, 5])
        loader = DataLoader(TensorDataset(torch.arange(8), torch.arange(8)), batch_size=2, sampler=sampler)
        orders = {tuple(torch.cat([x for x, _ in loader]).tolist()) for _ in range(200)}
        show(sorted(orders), len(loader), len(loader.dataset), len(loader.sampler))
    """)


def test_a_function_with_its_own_derivative():
    assert_same_numbers("""
        class ScaledCube(torch.autograd.Function):
            \"\"\"Its derivative is wrong on purpose.\"\"\"

            @staticmethod
            def forward(ctx, x, scale):
                ctx.save_for_backward(x)
                ctx.scale = scale
                return scale * x.pow(3), x.clamp(min=0)

            @staticmethod
            def backward(ctx, first, second):
                x, = ctx.saved_tensors
                grad = first.clone()
                grad[x < 0] = 0
                return ctx.scale * grad + second, None

        class Reverse(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                return x.view_as(x)
            @staticmethod
            def backward(ctx, g):
                return g.neg()

        w = torch.tensor(values(5), requires_grad=True)
        reverse = Reverse.apply
        a, b = ScaledCube.apply(reverse(w), 2.0)
        (a * b + a).sum().backward()
        show(a, w.grad)
    """)


def test_derivatives_of_derivatives_and_of_inputs():
    assert_trains_alike("""
        opt = optim.SGD(model.parameters(), 0.1)
        for _ in range(2):
            points = (x * 2).requires_grad_(True)
            out = model(points)
            slope = torch.autograd.grad(out, points, torch.ones_like(out), create_graph=True)[0]
            opt.zero_grad()
            (slope.norm(2, dim=1) - 1).pow(2).mean().backward()
            opt.step()
        attack = x.clone().detach().requires_grad_()
        for _ in range(2):
            model.zero_grad()
            model(attack).sum().backward()
            show(attack.grad)
    """)


def test_q_learning_with_a_target_network():
    assert_trains_alike("""
        target = copy.deepcopy(model).requires_grad_(False)
        opt = optim.AdamW(model.parameters(), lr=0.01, amsgrad=True)
        actions = torch.tensor([0, 1] * 6).unsqueeze(1)
        for _ in range(3):
            future = torch.zeros(12)
            with torch.no_grad():
                future[y[:, 0] > 0] = target(x[y[:, 0] > 0]).max(1)[0]
            loss = F.smooth_l1_loss(model(x).gather(1, actions), (y[:, 1] + 0.9 * future).unsqueeze(1))
            opt.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_value_(model.parameters(), 0.1)
            opt.step()
            for old, new in zip(target.parameters(), model.parameters()):
                old.data.copy_(0.5 * old.data + 0.5 * new.data)
    """)


def test_a_recurrent_state_that_is_detached_in_place():
    assert_same_numbers("""
        lstm = nn.LSTM(3, 2)
        started(lstm)
        opt, state = optim.SGD(lstm.parameters(), 0.1), None
        for _ in range(3):
            output, state = lstm(torch.from_numpy(values(4, 1, 3)), state)
            opt.zero_grad()
            output.sum().backward()
            opt.step()
            for part in state:
                part.detach_()
            show(output)
    """)


def test_packed_sequences_and_batches_of_one_part():
    assert_same_numbers("""
        from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
        import torch.utils.data as data
        lstm = nn.LSTM(3, 2, batch_first=True, bidirectional=True)
        started(lstm)
        for i, batch in enumerate(data.DataLoader(torch.from_numpy(values(4, 5, 3)), batch_size=2)):
            packed = pack_padded_sequence(batch, torch.tensor([2, 4]).cpu(), batch_first=True, enforce_sorted=False)
            output, (h, c) = lstm(packed)
            output, lengths = pad_packed_sequence(output, batch_first=True)
            show(output, lengths, h, batch[0])
        loader = data.DataLoader([{"x": torch.ones(2) * i} for i in range(4)], batch_size=2)
        show(len(loader.sampler), next(iter(loader))["x"], [batch["x"].std() for batch in loader])
    """)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("best = model.state_dict()\nloss_of().backward()\nopt.step()\nmodel.load_state_dict(best)", "is a copy"),
        ("s = optim.lr_scheduler.OneCycleLR(opt, 0.1, 10)", "momentum"),
        ("s = optim.lr_scheduler.CosineAnnealingLR(opt, 3)\nfor epoch in range(9):\n    s.step()", "rises again"),
        ("s = optim.lr_scheduler.CyclicLR(opt, 0.1, 1)\ns.step()", "CyclicLR"),
        ("opt = optim.LBFGS(model.parameters())", "other steps"),
        ("nn.utils.clip_grad_norm_(model.parameters(), 1)\nloss_of().backward()\nopt.step()", "after backward"),
        ("w = model[0].bias\nloss_of().backward()\ng = w.grad\nw.grad.zero_()\nprint(g)", "zero_() clears"),
        ("model[0].bias.data = model[2].bias.data", "share memory"),
        ("model[0].zero_grad()\nloss_of().backward()\nopt.step()", "only some"),
        ("head = optim.SGD(model[2].parameters())\nloss_of().backward()\nhead.zero_grad()\nopt.step()", "share"),
        ("head = optim.SGD(model[2].parameters())\nhead.step()\nhead.zero_grad()", "left from before"),
        (
            "opt = optim.SGD([{'params': model[0].parameters(), 'lr': 1}, {'params': model[2].parameters()}], 0.1)\n"
            "s = optim.lr_scheduler.StepLR(opt, 2)\nprint(s.get_last_lr())",
            "lr_scale",
        ),
        ("opt.step()", "No backward pass"),
        ("model = torch.load('model.pt')", "no pickles"),
        ("model.load_state_dict(torch.load('theirs.pt'))", "safetensors"),
        ("def train(thing):\n    thing.step()", "If `thing` is an optimizer"),
        ("torch.set_grad_enabled(False)", "only for a block"),
    ],
)
def test_training_that_cannot_be_ported_safely_gets_a_comment(source, words):
    port = ported(f"{SETUP}opt = optim.SGD(model.parameters(), 0.1)\n{source}\n")
    assert "# PORT:" in port and words in " ".join(port.replace("#  ", "").split())
