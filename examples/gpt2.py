"""Load GPT-2's published weights, let it write, and fine-tune it on your text. Needs the `gpt2` extra.

This example teaches how to use a model that was trained elsewhere. The modules below rebuild GPT-2 with the same
attribute names as the published file of weights, so `load_state_dict` can match the two. A tokenizer cuts text into
tokens, which are words or parts of words, and the model predicts each token from the tokens before it. Fine-tuning is
ordinary training that starts from those weights. See char_gpt.py for a transformer that is trained from scratch.
"""

import argparse
import json
import sys
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file
from tqdm import tqdm, trange

import minigrad as mg
from minigrad import nn, optim
from minigrad.nn import functional as F

FILES = ("config.json", "tokenizer.json", "model.safetensors")
# The settings in config.json that this program assumes. Every size of GPT-2 has these values.
ASSUMED = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}
Cache = dict[str, mg.Tensor]  # one block's keys and values for the tokens so far


class Dense(nn.Module):
    """A linear layer whose weight has the shape `(inputs, outputs)`, as in GPT-2's files. `nn.Linear` has the
    transpose.
    """

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(mg.zeros((inputs, outputs))), nn.Parameter(mg.zeros(outputs))

    def forward(self, x: mg.Tensor) -> mg.Tensor:
        return F.linear(x, self.weight.T, self.bias)


class Block(nn.Module):
    """A transformer block: attention and then an MLP, each after a layer norm, and each added to its input.

    The attributes have the names that the published weights use.
    """

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        width, self.heads = config["n_embd"], config["n_head"]
        inner = config.get("n_inner") or 4 * width
        self.ln_1, self.ln_2 = (nn.LayerNorm(width, config["layer_norm_epsilon"]) for _ in range(2))
        self.attn = {"c_attn": Dense(width, 3 * width), "c_proj": Dense(width, width)}
        self.mlp = {"c_fc": Dense(width, inner), "c_proj": Dense(inner, width)}

    def forward(self, x: mg.Tensor, cache: Cache) -> mg.Tensor:
        """Process the new tokens `x`, and add their keys and values to `cache`, which holds those of earlier tokens."""
        batch, length, _ = x.shape
        qkv = self.attn["c_attn"](self.ln_1(x)).reshape(batch, length, 3, self.heads, -1)
        q, k, v = qkv.transpose(2, 0, 3, 1, 4)  # each is (batch, heads, length, features)
        if cache:
            k, v = mg.concatenate([cache["k"], k], axis=2), mg.concatenate([cache["v"], v], axis=2)
        cache.update(k=k, v=v)
        # Each new token may attend to all the cached tokens and to itself, but to no later token.
        may_see = np.tri(length, k.shape[2], k.shape[2] - length, dtype=bool)
        attended = F.scaled_dot_product_attention(q, k, v, attn_mask=may_see)
        x = x + self.attn["c_proj"](attended.swapaxes(1, 2).reshape(x.shape))
        return x + self.mlp["c_proj"](F.gelu(self.mlp["c_fc"](self.ln_2(x)), approximate="tanh"))


class GPT2(nn.Module):
    """GPT-2 without its dropout: embeddings, a stack of blocks (`h`), and a final layer norm (`ln_f`)."""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        width, self.context, self.end_of_text = config["n_embd"], config["n_positions"], config["eos_token_id"]
        self.wte = {"weight": nn.Parameter(mg.zeros((config["vocab_size"], width)))}  # token embeddings
        self.wpe = {"weight": nn.Parameter(mg.zeros((self.context, width)))}  # position embeddings
        self.h = [Block(config) for _ in range(config["n_layer"])]
        self.ln_f = nn.LayerNorm(width, config["layer_norm_epsilon"])

    def forward(self, ids: mg.Tensor, caches: list[Cache] | None = None) -> mg.Tensor:
        """Map ids `(batch, length)` to logits for the next token, `(batch, length, vocabulary)`.

        With `caches`, which have an entry for each block and are updated in place, pass only the ids that are new.
        """
        caches = caches or [{} for _ in self.h]
        start = caches[0]["k"].shape[2] if caches[0] else 0
        x = F.embedding(ids, self.wte["weight"]) + self.wpe["weight"][start : start + ids.shape[1]]
        for block, cache in zip(self.h, caches):
            x = block(x, cache)
        return F.linear(self.ln_f(x), self.wte["weight"])  # the output layer is tied to the token embedding


def find(name: str) -> dict[str, Path]:
    """Return the paths of a model's files, in the folder `name` or else from the Hugging Face hub, which is cached."""
    if Path(name).is_dir():
        if missing := [file for file in FILES if not (Path(name) / file).is_file()]:
            raise SystemExit(f"The folder '{name}' lacks {', '.join(missing)}. Copy them from the model's hub page.")
        return {file: Path(name) / file for file in FILES}
    from huggingface_hub import hf_hub_download

    try:
        return {file: Path(hf_hub_download(name, file)) for file in FILES}
    except Exception as error:  # the client's errors, and its network library's, share no base class
        raise SystemExit(
            f"'{name}' is not a folder, and the hub did not give it: {error}\n"
            f"Check the name and your connection, or give --model a folder with {', '.join(FILES)}."
        ) from None


def load(files: dict[str, Path]) -> GPT2:
    """Build the model that config.json describes, and load its weights."""
    config = json.loads(files["config.json"].read_bytes())
    for key, value in ASSUMED.items():
        if config.get(key, value) != value:
            raise ValueError(f"its {key} is {config[key]!r}, where GPT-2 has {value!r}")
    model = GPT2(config)
    weights = {
        name.removeprefix("transformer."): array for name, array in load_file(files["model.safetensors"]).items()
    }
    # Some files also hold the attention masks and a copy of the tied output layer, which this model does not store.
    redundant = (".attn.bias", ".attn.masked_bias", "lm_head.weight")
    model.load_state_dict({name: array for name, array in weights.items() if not name.endswith(redundant)})
    return model


def load_tokenizer(path: Path) -> Any:
    from tokenizers import Tokenizer

    try:
        tokenizer = Tokenizer.from_str(path.read_text(encoding="utf-8"))
    except Exception as error:
        # Before version 1.0, the tokenizers library raises a bare Exception, so nothing narrower can be caught.
        raise ValueError(f"{path.name}: {error}") from None
    # From version 1.0 on, a tokenizer must be compiled before it can encode.
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def generate(model: GPT2, prompt: list[int], count: int, temperature: float, top_k: int) -> Iterator[int]:
    """Yield up to `count` tokens that continue the prompt, each drawn from the `top_k` likeliest."""
    caches: list[Cache] = [{} for _ in model.h]
    new = prompt
    for _ in range(count):
        with mg.no_grad():
            logits = model(mg.tensor([new], device=model.wte["weight"].device), caches)[0, -1]
            best, tokens = mg.top_k(logits, min(top_k, len(logits)))
            new = [tokens[mg.random.categorical(logits=best / temperature)].item()]
        if new[0] == model.end_of_text:
            return
        yield new[0]


def fine_tune(model: GPT2, ids: np.ndarray, args: argparse.Namespace) -> None:
    """Train the model on random passages of the tokens `ids`.

    The loss on the text's first passage is measured before and after the training, and printed.
    """
    opt = optim.AdamWConfig(grad_clipping=optim.GradientClippingConfig.global_norm(1.0)).init()
    # The biases and the norms' scales get no weight decay.
    opt.add_group(lambda path, p: p.ndim < 2, optim.AdamWConfig(weight_decay=None))
    warm = args.steps // 10
    schedule = optim.schedules.warmup(optim.schedules.cosine(args.lr, args.steps - warm), warm)

    def loss_at(starts: np.ndarray) -> mg.Tensor:
        batch = mg.tensor(ids[starts[:, None] + np.arange(args.context + 1)], device=args.device)
        return F.cross_entropy(model(batch[:, :-1]), batch[:, 1:], axis=-1)

    first = np.array([0])
    with mg.no_grad():
        before = loss_at(first)
    progress = trange(args.steps, desc="fine-tuning", unit="step")
    for _ in progress:
        loss = loss_at(mg.random.integers(0, len(ids) - args.context, args.batch_size).numpy())
        opt.step(schedule, model, loss.backward())
        progress.set_postfix(loss=f"{loss:.3f}", refresh=False)
    with mg.no_grad():
        print(f"Loss on the text's opening: {before:.3f} before, {loss_at(first):.3f} after")


def read_text(path: str) -> str:
    """Return the text of a UTF-8 file, without its byte-order mark, and with every line ending as a newline."""
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise SystemExit(f"Cannot read '{path}': {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise SystemExit(f"'{path}' is not UTF-8: see line {line}. Save it again with the encoding UTF-8.") from None
    if "\0" in text:
        raise SystemExit(f"'{path}' holds zero bytes, so it is UTF-16 or not text. Save it with the encoding UTF-8.")
    # Normalising makes an accented letter one character, even if it was typed as a letter and a separate accent.
    return unicodedata.normalize("NFC", text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--prompt", default="The best way to learn is", help="how the sample begins")
    parser.add_argument("--tokens", type=int, default=50, help="tokens to write, at most")
    parser.add_argument("--temperature", type=float, default=0.8, help="lower gives more predictable text")
    parser.add_argument("--top-k", type=int, default=40, help="draw from this many likeliest tokens; 1 is greedy")
    parser.add_argument("--fine-tune", metavar="FILE", help="first train on this UTF-8 text file")
    parser.add_argument("--steps", type=int, default=20, help="steps of fine-tuning")
    parser.add_argument("--batch-size", type=int, default=2, help="passages in one step")
    parser.add_argument("--context", type=int, default=64, help="tokens in one passage")
    parser.add_argument("--lr", type=float, default=1e-4, help="the highest learning rate")
    parser.add_argument("--save", metavar="FOLDER", help="a new folder for the result, which --model can then load")
    parser.add_argument("--seed", type=int, default=0, help="random seed for the passages and the sample")
    parser.add_argument("--device", default="cpu", help="where to train, such as cpu or cuda")
    args = parser.parse_args()
    for name in ("tokens", "temperature", "top_k", "steps", "batch_size", "context", "lr"):
        if not getattr(args, name) > 0:
            parser.error(f"--{name.replace('_', '-')} must be above 0")
    if args.save and (Path(args.save).exists() or not Path(args.save).parent.is_dir()):
        parser.error(f"--save must name a new folder inside one that exists, not '{args.save}'")
    try:
        mg.zeros((), device=args.device)  # fail now, with a clear message, if the device is not available
    except mg.DeviceError as error:
        parser.error(str(error))
    return args


def main() -> None:
    args = parse_arguments()
    try:
        import huggingface_hub  # noqa: F401
        import tokenizers  # noqa: F401
    except ImportError as error:
        raise SystemExit(f"This example needs {error.name}. In the clone, run: pip install '.[gpt2]'") from None
    text = None if args.fine_tune is None else read_text(args.fine_tune)
    files = find(args.model)
    try:
        tokenizer, model = load_tokenizer(files["tokenizer.json"]), load(files).to(args.device)
    except (OSError, KeyError, TypeError, ValueError, SafetensorError) as error:
        remedy = "It must be a whole GPT-2, in float32 or float16."
        raise SystemExit(f"Cannot load '{args.model}': {type(error).__name__}: {error}\n{remedy}") from None
    prompt = tokenizer.encode(args.prompt).ids or [model.end_of_text]
    if len(prompt) + args.tokens > model.context:
        raise SystemExit(
            f"The prompt's {len(prompt)} tokens and --tokens {args.tokens} are more than the {model.context} "
            "that the model can see. Shorten one of them."
        )

    mg.seed(args.seed)
    if text is not None:
        ids = np.array(tokenizer.encode(text).ids)
        if args.context > model.context:
            raise SystemExit(f"The model can see {model.context} tokens. Use a --context of at most that.")
        if len(ids) <= args.context:
            raise SystemExit(f"The text has {len(ids)} tokens. Use more text, or a --context below that.")
        fine_tune(model, ids, args)
    if args.save:
        Path(args.save).mkdir()
        model.save_weights(Path(args.save) / "model.safetensors")
        for file in ("config.json", "tokenizer.json"):
            (Path(args.save) / file).write_bytes(files[file].read_bytes())
        print(f"Saved {args.save}")

    tokens = generate(model, prompt, args.tokens, args.temperature, args.top_k)
    sample = tokenizer.decode([*prompt, *tqdm(tokens, desc="writing", total=args.tokens, unit="token", leave=False)])
    print(sample.encode(sys.stdout.encoding, "replace").decode(sys.stdout.encoding))  # not every terminal is UTF-8


if __name__ == "__main__":
    main()
