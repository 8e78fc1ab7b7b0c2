"""Each example, run briefly as a user would run it, with warnings as errors."""

import json
import os
import re
import runpy
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file

import minigrad as mg
from minigrad.data import datasets
from tests.helpers import ROOT, RULES, assert_same, peer, python

EXAMPLES = ROOT / "examples"
# The examples that train on one device. The examples for several devices are tested with mg.parallel.
TRAINERS = ["cartpole", "char_gpt", "cnn", "custom", "digits", "fashion_mnist", "gpt2", "linear_regression", "moons"]
TRAINERS += ["diffusion", "graph_net", "ode", "optimizers", "pendulum", "pinn", "sweep", "translation", "vae"]
TRAINERS += ["neural_operator"]
TINY_GPT = ["--context=8", "--width=16", "--heads=2", "--layers=1", "--length=40", "--device=cpu:1"]
VERSE = "Zoë counts: one, two, three.\nAnd again, 再び!\n" * 20
needs_fashion_mnist = pytest.mark.skipif(
    not os.path.isdir(datasets._DEBIAN_FASHION_MNIST), reason="Debian's package is not installed"
)


@pytest.fixture
def example(tmp_path, monkeypatch, capsys):
    """Run an example in an empty folder and return what it printed. It stays in this process, to share the imports."""
    monkeypatch.chdir(tmp_path)

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [f"{name}.py", *arguments])
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        return capsys.readouterr()

    return run


@pytest.fixture
def refusal(example, capsys):
    """Run an example that must stop with a message, not a traceback, and return the message."""

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            example(*arguments)
        assert stop.value.code
        return f"{capsys.readouterr().err}{stop.value}"

    return run


def numbers(text):
    return [float(number) for number in re.findall(r"-?\d+\.\d+", text)]


def is_picture(path):
    return path.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("name", TRAINERS)
def test_an_example_has_help_and_explains_a_bad_device(name, example, refusal, capsys):
    with pytest.raises(SystemExit, match="0"):
        example(name, "--help")
    assert {"--seed", "--device"} <= set(capsys.readouterr().out.split())
    assert "'gpu' is not a device" in refusal(name, "--device=gpu")
    assert "cuda:99" in refusal(name, "--device=cuda:99")


def test_the_gallery_lists_every_example():
    gallery = (ROOT / "docs/examples.md").read_text(encoding="utf-8")
    assert [path.name for path in EXAMPLES.glob("*.py") if f"../examples/{path.name}" not in gallery] == []


def test_a_picture_that_cannot_be_saved_is_refused_before_training(refusal):
    assert "a folder that exists" in refusal("moons", "--out=nowhere/moons.png")


def test_the_scalar_graph_agrees_with_a_nudge_and_is_drawn(example, refusal, tmp_path):
    out = "graph.png" if shutil.which("dot") else "graph.dot"
    nudged, taped = numbers(example("scalar_graph", f"--out={out}").out)[-2:]
    assert nudged == pytest.approx(taped, abs=1e-5) and abs(taped) > 0.1
    assert (tmp_path / out).read_bytes().startswith((b"\x89PNG", b"digraph"))
    assert "End it in" in refusal("scalar_graph", "--out=graph.doc")


@pytest.mark.slow
def test_the_demo_shows_progress_and_reaches_97_percent():
    done = python("-W", "error", "examples/digits.py", "--device=cpu:1")
    assert numbers(done.stdout)[-1] >= 97
    assert "100%|" in done.stderr


@pytest.mark.slow
def test_the_shipped_digits_are_read_by_ten_lines_of_c_and_by_onnx_runtime(example, refusal, tmp_path):
    peer("onnxruntime")
    said = example("ship", "--epochs=10", "--out=my files").out
    ours, theirs = numbers(said)
    assert ours == theirs > 90
    assert re.search(r"reads (\d), is \1", said)
    program = (tmp_path / "my files/classify.c").read_text()
    assert len(program.splitlines()) == 10 and program in (ROOT / "docs/shipping.md").read_text(encoding="utf-8")
    assert "--out must be a folder" in refusal("ship", "--out=my files/digits.c")


@needs_fashion_mnist
@pytest.mark.parametrize(("flags", "least"), [([], 88), (["--no-jit", "--epochs=1", "--device=cpu:1"], 82)])
@pytest.mark.slow
def test_fashion_mnist_reaches_its_accuracy(flags, least, example):
    said = example("fashion_mnist", *flags).out
    assert numbers(said)[-1] >= least
    assert re.match(r"epoch +1: .* s\n", said)


@needs_fashion_mnist
@pytest.mark.slow
def test_the_cnn_learns_from_a_few_pictures(example, tmp_path):
    assert numbers(example("cnn", "--limit=1000", "--epochs=1", "--batch-size=25", "--device=cpu:1").out)[-1] >= 70
    assert is_picture(tmp_path / "cnn.png")


def test_the_cnn_says_where_to_get_its_data(refusal):
    assert "apt install dataset-fashion-mnist" in refusal("cnn", "--data=.")


@pytest.mark.slow
def test_the_optimizers_example_draws_every_update_rule(example, tmp_path):
    said = example("optimizers", "--steps=5", "--epochs=1", "--device=cpu:1").out
    assert all(rule.__name__.removesuffix("Config") in said for rule in RULES)
    assert is_picture(tmp_path / "optimizers.png")


def test_linear_regression_finds_the_least_squares_line_or_says_that_it_diverged(example, refusal, tmp_path):
    found, exact = np.reshape(numbers(example("linear_regression", "--device=cpu:1").out), (2, 2))
    np.testing.assert_allclose(found, exact, atol=1e-3)
    assert is_picture(tmp_path / "linear_regression.png")
    assert "Use an --lr below" in refusal("linear_regression", "--lr=10")


@pytest.mark.slow
def test_the_moons_are_separated(example, tmp_path):
    assert numbers(example("moons", "--device=cpu:1").out)[-1] >= 97
    assert is_picture(tmp_path / "moons.png")


@pytest.mark.slow
def test_the_autoencoder_uses_its_code(example, tmp_path):
    reconstruction, divergence = numbers(example("vae", "--epochs=30", "--device=cpu:1").out)
    # With an unused code it would draw the average digit, which costs 27 nats.
    assert reconstruction < 24 and divergence > 1
    assert is_picture(tmp_path / "vae.png")


@pytest.mark.slow
def test_the_diffusion_model_draws_the_whole_spiral(example, tmp_path):
    on_it, _, covered = numbers(example("diffusion", "--steps=1000", "--levels=50", "--device=cpu:1").out)
    assert on_it > 85 and covered > 95  # a quarter of pure noise lies that near
    assert is_picture(tmp_path / "diffusion.png")


@pytest.mark.slow
def test_the_graph_net_learns_from_the_links(example, tmp_path):
    without_links, with_links = numbers(example("graph_net", "--device=cpu:1").out)
    assert without_links < 60 and with_links > 90
    assert is_picture(tmp_path / "graph_net.png")


@pytest.mark.slow
def test_the_translator_gets_new_numbers_right(example, tmp_path):
    said = example("translation", "--epochs=2", "--number=21401", "--device=cpu:1").out
    assert "twenty one thousand four hundred one -> ein und zwanzig tausend vier hundert eins <end>" in said
    assert numbers(said)[-1] > 90
    assert is_picture(tmp_path / "translation.png")


@pytest.mark.slow
def test_the_neural_operator_predicts_new_waves_on_a_finer_grid(example, tmp_path):
    assert numbers(example("neural_operator", "--steps=500", "--device=cpu:1").out)[-1] < 5  # in percent
    assert is_picture(tmp_path / "neural_operator.png")


@pytest.mark.slow
def test_the_physics_informed_net_follows_the_exact_solution(example, tmp_path):
    assert numbers(example("pinn", "--device=cpu:1").out)[-1] < 0.1
    assert is_picture(tmp_path / "pinn.png")


@pytest.mark.slow
def test_the_ode_fit_finds_the_true_parameters_or_says_that_it_diverged(example, refusal, tmp_path):
    true, fitted = np.reshape(numbers(example("ode", "--device=cpu:1").out)[:-1], (6, 2)).T
    np.testing.assert_allclose(fitted, true, rtol=0.05)
    assert is_picture(tmp_path / "ode.png")
    assert "Use an --lr below" in refusal("ode", "--lr=100", "--steps=20", "--device=cpu:1")


@pytest.mark.slow
def test_the_policy_learns_to_balance_the_pole(example, tmp_path):
    assert numbers(example("cartpole", "--device=cpu:1").out)[-1] >= 95
    assert is_picture(tmp_path / "cartpole.png")
    # Without the training it falls, so the simulator does not hold the pole up by itself.
    assert numbers(example("cartpole", "--steps=1", "--device=cpu:1").out)[-1] == 0


@pytest.mark.slow
def test_the_actor_learns_to_swing_the_pendulum_up(example, tmp_path):
    *_, reward, upright = numbers(example("pendulum", "--device=cpu:1").out)
    assert reward > -200 and upright >= 95  # a pendulum that is left alone earns about -1200
    assert is_picture(tmp_path / "pendulum.png")


@pytest.mark.slow
def test_the_sweep_finds_a_good_setting(example, tmp_path):
    assert numbers(example("sweep", "--steps=100", "--device=cpu:1").out)[-1] >= 94
    assert is_picture(tmp_path / "sweep.png")


def test_a_custom_op_is_checked_and_a_custom_update_rule_trains_it(example, tmp_path):
    said = example("custom", "--device=cpu:1").out
    assert "order 2" in said and "the check fails" in said
    assert numbers(said)[-1] < 0.02
    assert is_picture(tmp_path / "custom.png")


@pytest.mark.slow
def test_the_character_gpt_needs_no_file(example):
    loss, chance = numbers(re.search("Held-out.*", example("char_gpt", *TINY_GPT, "--steps=50").out)[0])
    assert loss < chance - 0.5


@pytest.mark.slow
def test_the_character_gpt_scores_and_writes_through_its_cache_as_it_would_without(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "verse.txt").write_text(VERSE, encoding="utf-8")
    flags = [*TINY_GPT, "--layers=2", "--steps=1", "--temperature=1e-9"]  # so the likeliest is always drawn
    monkeypatch.setattr(sys, "argv", ["char_gpt.py", "verse.txt", *flags, "--length=0"])
    with mg.definitions_only():  # compiling the one training step would take most of the time
        gpt = runpy.run_path(str(EXAMPLES / "char_gpt.py"))
    model, ids = gpt["model"], gpt["ids"]

    @mg.jit
    def cached(batch):
        def read_one(caches, row):
            return model.read(*row, caches)[::-1]

        return mg.scan(read_one, model.empty_caches(2), (batch.T, mg.arange(8, device="cpu:1")))[1].swapaxes(0, 1)

    with mg.no_grad():
        for parameter in model.parameters():  # large enough that every character and position matters
            mg.nn.init.normal_(parameter, std=0.5)
        batch = mg.tensor(ids[:16].reshape(2, 8), device="cpu:1")
        np.testing.assert_allclose(cached(batch).numpy(), model(batch).numpy(), rtol=0, atol=1e-4)

        for prompt_length in (1, 7, 8, 20):
            expected = ids[:prompt_length].tolist()
            window = expected[-8:]
            for _ in range(30):
                expected.append(model(mg.tensor([window], device="cpu:1"))[0, -1].argmax().item())
                window = window + expected[-1:] if len(window) < 8 else expected[-4:]
            assert gpt["write"](expected[:prompt_length], 30) == expected


@pytest.mark.slow
def test_the_character_gpt_resumes_after_ctrl_c_as_if_unbroken(example, tmp_path):
    (tmp_path / "verse.txt").write_text(VERSE, encoding="utf-8")
    command = ["verse.txt", *TINY_GPT, "--steps=600", "--temperature=0.1"]
    unbroken = example("char_gpt", *command, "--checkpoint=unbroken.safetensors").out
    assert "one, two, three." in unbroken

    arguments = [sys.executable, "-W", "error", EXAMPLES / "char_gpt.py", *command]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stderr.read(1)  # the progress bar has appeared
        process.send_signal(signal.SIGINT)
        said, complaints = process.communicate()
    assert process.returncode == 130 and b"Traceback" not in complaints
    step = int(re.search(rb"Saved at step (\d+)", said)[1])

    resumed = example("char_gpt", *command).out
    assert f"at step {step}\n" in resumed and step < 600
    assert resumed.partition("Held-out")[2] == unbroken.partition("Held-out")[2]
    expected, got = load_file("unbroken.safetensors"), load_file("char_gpt.safetensors")
    for name in expected:
        assert_same(got[name], expected[name])


@pytest.mark.slow
def test_the_character_gpt_reads_one_text_however_it_was_saved(example, refusal, tmp_path):
    def run(text, *flags, by=example):
        (tmp_path / "verse.txt").write_bytes(text.encode())
        return by("char_gpt", "verse.txt", *TINY_GPT, "--steps=1", *flags)

    run(VERSE)
    # A checkpoint resumes only on the very text that it was trained on.
    for same in ("\ufeff" + VERSE, VERSE.replace("\n", "\r\n"), VERSE.replace("ë", "e\u0308")):
        assert "Resuming" in run(same).out
    assert "different text" in run(VERSE + "!", by=refusal)
    assert "different layers" in run(VERSE, "--layers=2", by=refusal)
    assert "never uses ['Q']" in run(VERSE, "--prompt=Q", by=refusal)
    (tmp_path / "char_gpt.safetensors").write_bytes(b"damaged")
    assert "To start afresh" in run(VERSE, by=refusal)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "Cannot read 'text.txt'"),
        (b"", "has 0 characters, and needs 650"),
        ("One\nZoë".encode("cp1252"), "not UTF-8: see line 2"),
        (VERSE.encode("utf-16"), "not UTF-8"),
        (("plain" * 200).encode("utf-16-le"), "UTF-16 or not text"),
    ],
    ids=["missing", "empty", "cp1252", "utf-16", "utf-16 with no mark"],
)
def test_the_character_gpt_explains_a_text_that_it_cannot_use(content, message, refusal, tmp_path):
    if content is not None:
        (tmp_path / "text.txt").write_bytes(content)
    assert message in refusal("char_gpt", "text.txt")


def test_gpt2_has_the_logits_and_the_greedy_text_of_transformers():
    torch, transformers = peer("torch"), peer("transformers")
    gpt2 = runpy.run_path(str(EXAMPLES / "gpt2.py"))
    files = gpt2["find"]("distilbert/distilgpt2")
    ours = gpt2["load"](files)
    theirs = transformers.GPT2LMHeadModel.from_pretrained(files["config.json"].parent).eval()
    tokenizer = peer("tokenizers").Tokenizer.from_file(str(files["tokenizer.json"]))
    ids = np.reshape(tokenizer.encode("A gradient tells each weight which way to move. " + VERSE).ids[:64], (2, 32))
    with mg.no_grad(), torch.no_grad():
        expected = theirs(torch.tensor(ids)).logits.numpy()
        np.testing.assert_allclose(ours(mg.tensor(ids)).numpy(), expected, rtol=0, atol=1e-3)
        # minigrad's model writes through its cache, while the model of transformers sees the whole text at once.
        written = list(gpt2["generate"](ours, ids[0, :5].tolist(), 8, 1.0, 1))
        assert theirs(torch.tensor([[*ids[0, :5], *written]])).logits[0, 4:-1].argmax(-1).tolist() == written
    assert len(written) == 8


@pytest.fixture
def tiny_gpt2(tmp_path):
    """A folder with a very small GPT-2, written by transformers, and a text to train it on."""
    torch, transformers, tokenizers = peer("torch"), peer("transformers"), peer("tokenizers")
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([VERSE], special_tokens=["<|endoftext|>"], show_progress=False)
    sizes = {"n_positions": 32, "n_embd": 16, "n_layer": 1, "n_head": 2, "vocab_size": tokenizer.get_vocab_size()}
    torch.manual_seed(0)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    model.save_pretrained(tmp_path / "tiny")
    tokenizer.save(str(tmp_path / "tiny/tokenizer.json"))
    (tmp_path / "verse.txt").write_text(VERSE, encoding="utf-8")
    return tmp_path / "tiny"


def test_gpt2_fine_tunes_and_saves_a_folder_that_it_can_load(tiny_gpt2, example):
    sampling = ["--prompt=Zoë counts", "--tokens=8", "--top-k=1", "--device=cpu:1"]
    training = ["--fine-tune=verse.txt", "--context=24", "--steps=300", "--lr=0.01", "--save=tuned"]
    said = example("gpt2", "--model=tiny", *sampling, *training).out
    before, after = numbers(said)
    assert after < before / 5 and "Zoë counts: one, two" in said
    assert said.endswith(example("gpt2", "--model=tuned", *sampling).out)


def test_gpt2_explains_what_it_cannot_use(tiny_gpt2, refusal):
    assert "lacks config.json" in refusal("gpt2", "--model=.")
    assert "is not a folder" in refusal("gpt2", "--model=./no/such/folder")
    assert "more than the 32" in refusal("gpt2", "--model=tiny")
    assert "--context of at most" in refusal("gpt2", "--model=tiny", "--tokens=1", "--fine-tune=verse.txt")
    assert "a new folder" in refusal("gpt2", "--model=tiny", "--save=tiny")
    (tiny_gpt2 / "model.safetensors").write_bytes(b"damaged")
    assert "Cannot load 'tiny'" in refusal("gpt2", "--model=tiny")
    (tiny_gpt2 / "config.json").write_text(json.dumps({"model_type": "bert"}))
    assert "its model_type is 'bert'" in refusal("gpt2", "--model=tiny")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("right", "wrong", "expected"),
    [("", "", "6 passed"), ("(g * (gate", "((gate", "ignores the incoming gradient"), ("axis=-1,", "axis=0,", "rows")],
)
def test_the_students_pytest_file_passes_and_finds_planted_mistakes(right, wrong, expected, tmp_path):
    source = (EXAMPLES / "test_student_code.py").read_text(encoding="utf-8")
    (tmp_path / "test_lab.py").write_text(source.replace(right, wrong), encoding="utf-8")
    command = [sys.executable, "-m", "pytest", "-x", "-q", "test_lab.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert expected in done.stdout and done.returncode == (1 if wrong else 0), done.stdout
