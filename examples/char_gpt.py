"""Train a small GPT on the characters of a text file, and let it write. Ctrl-C saves; the same command resumes."""

import argparse
import hashlib
import signal
import sys
import threading
import unicodedata
from pathlib import Path

import numpy as np
from tqdm import tqdm

import minigrad as mg
from minigrad import nn, optim
from minigrad.nn import functional as F

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
parser.add_argument("text", nargs="?", help="a UTF-8 text file; without one, minigrad's own source code")
parser.add_argument("--steps", type=int, default=1000, help="updates of the weights, in all")
parser.add_argument("--batch-size", type=int, default=8, help="passages in one micro-batch")
parser.add_argument("--accumulate", type=int, default=2, help="micro-batches in one update")
parser.add_argument("--context", type=int, default=64, help="characters that the model sees at once")
parser.add_argument("--width", type=int, default=96, help="features for each character")
parser.add_argument("--heads", type=int, default=4, help="attention heads; they must divide the width")
parser.add_argument("--layers", type=int, default=3, help="transformer blocks")
parser.add_argument("--lr", type=float, default=4e-3, help="the highest learning rate")
parser.add_argument("--checkpoint", default="char_gpt.safetensors", help="where the run is saved and resumed from")
parser.add_argument("--prompt", help="how the sample begins; without one, as the text does")
parser.add_argument("--length", type=int, default=400, help="characters to write")
parser.add_argument("--temperature", type=float, default=0.7, help="lower is safer, higher is wilder")
parser.add_argument("--seed", type=int, default=0, help="for the weights, the passages and the sample")
parser.add_argument("--device", default="cpu", help="where to train, such as cpu or cuda")
args = parser.parse_args()
for name in ("steps", "batch_size", "accumulate", "context", "width", "heads", "layers", "lr", "temperature"):
    if not getattr(args, name) > 0:
        parser.error(f"--{name.replace('_', '-')} must be above 0")
if args.width % args.heads:
    parser.error(f"--heads ({args.heads}) must divide --width ({args.width})")
if not Path(args.checkpoint).parent.is_dir():
    parser.error(f"--checkpoint must be in a folder that exists, not '{args.checkpoint}'")
try:
    mg.zeros((), device=args.device)
except mg.DeviceError as error:
    parser.error(str(error))

Cache = list[mg.Tensor]  # one block's keys and values, each (batch, heads, context, features)


class Block(nn.Module):
    """Attention lets each character look at the earlier ones; the MLP then works on each by itself."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width))

    def project(self, x: mg.Tensor) -> mg.Tensor:
        """Queries, keys and values, stacked. Each is `(batch, heads, length, features)`."""
        batch, length, _ = x.shape
        return self.qkv(self.attention_norm(x)).reshape(batch, length, 3, self.heads, -1).transpose(2, 0, 3, 1, 4)

    def absorb(self, x: mg.Tensor, seen: mg.Tensor) -> mg.Tensor:
        x = x + self.mix(seen.swapaxes(1, 2).reshape(x.shape))
        return x + self.mlp(self.mlp_norm(x))

    def forward(self, x: mg.Tensor) -> mg.Tensor:
        q, k, v = self.project(x)
        return self.absorb(x, F.scaled_dot_product_attention(q, k, v, is_causal=True))

    def read(self, x: mg.Tensor, at: mg.Tensor, cache: Cache) -> tuple[mg.Tensor, Cache]:
        """`forward` for the one character at position `at`. The earlier ones' keys and values are in the cache."""
        q, *new = self.project(x)
        # Compiled shapes are fixed, so the cache has its full size from the start, and a mask hides the unused part.
        k, v = (mg.dynamic_update_slice(old, row, (0, 0, at, 0)) for old, row in zip(cache, new))
        may_see = mg.arange(k.shape[2], device=x.device) <= at
        return self.absorb(x, F.scaled_dot_product_attention(q, k, v, attn_mask=may_see)), [k, v]


class GPT(nn.Module):
    def __init__(self, characters: int, context: int, width: int, heads: int, layers: int) -> None:
        super().__init__()
        self.cache_shape = (heads, context, width // heads)
        self.character, self.position = nn.Embedding(characters, width), nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, characters, bias=False)
        self.head.weight = self.character.weight  # tied: one matrix both reads and writes characters
        for parameter in self.parameters():
            if parameter.ndim == 2:
                nn.init.normal_(parameter, std=0.04)

    def forward(self, ids: mg.Tensor) -> mg.Tensor:
        """From ids `(batch, length)` to scores for the next character, `(batch, length, characters)`."""
        x = self.character(ids) + self.position.weight[: ids.shape[1]]
        return self.head(self.norm(self.blocks(x)))

    def empty_caches(self, batch: int) -> list[Cache]:
        empty = mg.zeros((batch, *self.cache_shape), device=self.position.weight.device)
        return [[empty, empty] for _ in self.blocks]

    def read(self, ids: mg.Tensor, at: mg.Tensor, caches: list[Cache]) -> tuple[mg.Tensor, list[Cache]]:
        """From the ids `(batch,)` at position `at` to the scores `(batch, characters)` that `forward` gives there."""
        x, filled = (self.character(ids) + self.position(at))[:, None], []
        for block, cache in zip(self.blocks, caches):
            x, cache = block.read(x, at, cache)
            filled.append(cache)
        return self.head(self.norm(x[:, 0])), filled


def read_text(path: str) -> str:
    """The text of a UTF-8 file, without its byte-order mark, and with every kind of line ending as a newline."""
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise SystemExit(f"Cannot read '{path}': {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise SystemExit(f"'{path}' is not UTF-8: see line {line}. Save it again with the encoding UTF-8.") from None
    if "\0" in text:
        raise SystemExit(f"'{path}' holds zero bytes, so it is UTF-16 or not text. Save it with the encoding UTF-8.")
    return unicodedata.normalize("NFC", text)  # an accented letter is one character, however it was typed


sources = sorted(Path(mg.__file__).parent.rglob("*.py"))
text = "".join(read_text(str(path)) for path in (sources if args.text is None else [args.text]))
if len(text) < (least := 10 * (args.context + 1)):
    raise SystemExit(f"The text has {len(text)} characters, and needs {least}. Use more text or a smaller --context.")
alphabet = sorted(set(text))
id_of = {character: i for i, character in enumerate(alphabet)}
prompt = unicodedata.normalize("NFC", args.prompt or text[:3])
if unknown := sorted(set(prompt) - set(alphabet)):
    raise SystemExit(f"The text never uses {unknown}, so the model cannot read them. Leave them out of --prompt.")
ids = np.fromiter((id_of[character] for character in text), np.int32, len(text))
train_ids, held_out_ids = np.split(ids, [len(ids) - len(ids) // 10])

mg.seed(args.seed)
sizes = {name: getattr(args, name) for name in ("context", "width", "heads", "layers")}
model = GPT(len(alphabet), **sizes).to(args.device)
config = optim.AdamWConfig(beta2=0.99, weight_decay=0.1, grad_clipping=optim.GradientClippingConfig.global_norm(1.0))
# Biases and the norms' scales are not decayed: pulling them to zero only harms.
opt = config.init().add_group(lambda path, p: p.ndim < 2, optim.AdamWConfig(beta2=0.99, weight_decay=None))
warm = args.steps // 10
schedule = optim.schedules.warmup(optim.schedules.cosine(args.lr, args.steps - warm, end=args.lr / 10), warm)
accumulator = optim.GradientsAccumulator()
print(f"{len(text):,} characters of {len(alphabet)} kinds; {sum(p.size for p in model.parameters()):,} parameters")


def passages(source: np.ndarray, starts: np.ndarray) -> mg.Tensor:
    return mg.tensor(source[starts[:, None] + np.arange(args.context + 1)], device=args.device)


def loss_on(batch: mg.Tensor) -> mg.Tensor:
    """Each character's label is the one after it."""
    return F.cross_entropy(model(batch[:, :-1]), batch[:, 1:], axis=-1)


@mg.jit
def accumulate(batch: mg.Tensor) -> mg.Tensor:
    loss = loss_on(batch)
    accumulator.accumulate(model, loss.backward(), weight=len(batch))
    return loss


@mg.jit
def update() -> None:
    opt.step(schedule, model, accumulator.grads())


run = {**sizes, "text": hashlib.sha256(text.encode()).hexdigest()}
if Path(args.checkpoint).exists():
    afresh = "To start afresh, delete it or give another --checkpoint."
    try:
        saved = mg.load_checkpoint(args.checkpoint, random_state=False)
        if changed := [name for name in run if not isinstance(saved, dict) or saved.get(name) != run[name]]:
            raise SystemExit(f"'{args.checkpoint}' is from a run with different {', '.join(changed)}. {afresh}")
        mg.load_checkpoint(args.checkpoint, model=model, optimizer=opt)  # with the random state, so the same passages
    except (OSError, mg.CheckpointError) as error:
        raise SystemExit(f"{error} {afresh}") from None
    print(f"Resuming '{args.checkpoint}' at step {opt.step_count}")

# Ctrl-C only raises a flag, so that what is saved is never half of an update.
interrupted = threading.Event()
usual_handler = signal.signal(signal.SIGINT, lambda *_: interrupted.set())
with tqdm(desc="training", total=max(args.steps, opt.step_count), initial=opt.step_count, unit="step") as progress:
    while opt.step_count < args.steps:
        starts = mg.random.integers(0, len(train_ids) - args.context, (args.accumulate, args.batch_size)).numpy()
        losses = [accumulate(passages(train_ids, row)).item() for row in starts]
        update()
        progress.set_postfix(loss=f"{np.mean(losses):.3f}", refresh=False)
        progress.update()
        stopping = interrupted.is_set()
        if stopping or opt.step_count % 200 == 0 or opt.step_count == args.steps:
            mg.save_checkpoint(args.checkpoint, model=model, optimizer=opt, extra=run)
        if stopping:
            progress.write(f"Saved at step {opt.step_count}. Run the same command to go on.")
            sys.exit(130)
signal.signal(signal.SIGINT, usual_handler)


@mg.jit
def fill(window: mg.Tensor, temperature: float) -> mg.Tensor:
    """Go through a window of `context` ids, drawing one wherever it has -1. Returns the id drawn after each."""

    def turn(carry: tuple[mg.Tensor, list[Cache]], row: tuple[mg.Tensor, mg.Tensor]) -> tuple[object, mg.Tensor]:
        (drawn, caches), (at, given) = carry, row
        scores, caches = model.read(mg.where(given < 0, drawn, given)[None], at, caches)
        drawn = mg.random.categorical(logits=scores[0] / temperature)
        return (drawn, caches), drawn

    return mg.scan(turn, (window[0], model.empty_caches(1)), (mg.arange(len(window), device=window.device), window))[1]


def write(start: list[int], length: int) -> list[int]:
    """`start`, and then `length` more ids."""
    written, known = list(start), start[-args.context :]
    while len(written) < len(start) + length:
        window = mg.tensor(known + [-1] * (args.context - len(known)), device=args.device)
        written += fill(window, args.temperature).tolist()[len(known) - 1 :]
        # Positions are learned and absolute, so a cached key is wrong once its character moves. Instead of sliding,
        # a full window jumps: its later half is read again from position 0, and the rest is free to be written.
        known = written[-max(1, args.context // 2) :]
    return written[: len(start) + max(0, length)]


mg.seed(args.seed)
with mg.no_grad():
    held_out = passages(held_out_ids, np.linspace(0, len(held_out_ids) - args.context - 1, 64).astype(int))
    print(f"Held-out loss: {loss_on(held_out):.3f} nats a character; blind guessing has {np.log(len(alphabet)):.3f}\n")
    written = write([id_of[character] for character in prompt], args.length)
sample = "".join(alphabet[i] for i in written)
print(sample.encode(sys.stdout.encoding, "replace").decode(sys.stdout.encoding))  # not every terminal is UTF-8
