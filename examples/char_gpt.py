"""Train a small GPT on the characters of a text file, and let it write. Ctrl-C saves; the same command resumes.

This example teaches how a transformer language model works, and what a long training run needs: a warm-up, gradient
clipping, gradients added up over several micro-batches, and checkpoints. The model learns to predict each character
from the characters before it. To write, it draws a character from its prediction, and reads that character as its next
input. A cache of the attention's keys and values saves it from reading the earlier characters again each time.
"""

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
parser.add_argument("--temperature", type=float, default=0.7, help="lower gives more predictable text")
parser.add_argument("--seed", type=int, default=0, help="random seed for the weights, the passages and the sample")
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
    mg.zeros((), device=args.device)  # fail now, with a clear message, if the device is not available
except mg.DeviceError as error:
    parser.error(str(error))

# One block's keys and values for the characters read so far. Each has the shape (batch, heads, context, features).
Cache = list[mg.Tensor]


class Block(nn.Module):
    """A transformer block: attention lets each character look at earlier ones, and an MLP then works on each."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)  # computes the queries, keys and values together
        self.mix = nn.Linear(width, width)  # combines the results of the heads
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width))

    def project(self, x: mg.Tensor) -> mg.Tensor:
        """Return the queries, keys and values, stacked. Each has the shape `(batch, heads, length, features)`."""
        batch, length, _ = x.shape
        return self.qkv(self.attention_norm(x)).reshape(batch, length, 3, self.heads, -1).transpose(2, 0, 3, 1, 4)

    def finish(self, x: mg.Tensor, attended: mg.Tensor) -> mg.Tensor:
        """Finish the block: add the attention's result to `x`, and then add the MLP's result."""
        x = x + self.mix(attended.swapaxes(1, 2).reshape(x.shape))
        return x + self.mlp(self.mlp_norm(x))

    def forward(self, x: mg.Tensor) -> mg.Tensor:
        q, k, v = self.project(x)
        return self.finish(x, F.scaled_dot_product_attention(q, k, v, is_causal=True))

    def read(self, x: mg.Tensor, at: mg.Tensor, cache: Cache) -> tuple[mg.Tensor, Cache]:
        """Do what `forward` does, but for only the character at position `at`. Return the result and the updated cache.

        The keys and values of the earlier characters come from `cache`.
        """
        q, *new = self.project(x)
        # Compiled shapes are fixed, so the cache has its full size from the start, and a mask hides the unused part.
        k, v = (mg.dynamic_update_slice(old, row, (0, 0, at, 0)) for old, row in zip(cache, new))
        may_see = mg.arange(k.shape[2], device=x.device) <= at
        return self.finish(x, F.scaled_dot_product_attention(q, k, v, attn_mask=may_see)), [k, v]


class GPT(nn.Module):
    """Embeddings of characters and positions, a stack of blocks, and a layer that scores the next character."""

    def __init__(self, characters: int, context: int, width: int, heads: int, layers: int) -> None:
        super().__init__()
        self.cache_shape = (heads, context, width // heads)
        self.character, self.position = nn.Embedding(characters, width), nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, characters, bias=False)
        # Tie the weights, so that one matrix both embeds the input characters and scores the output characters.
        self.head.weight = self.character.weight
        for parameter in self.parameters():
            if parameter.ndim == 2:
                nn.init.normal_(parameter, std=0.04)

    def forward(self, ids: mg.Tensor) -> mg.Tensor:
        """Map ids `(batch, length)` to scores for the next character, `(batch, length, characters)`."""
        x = self.character(ids) + self.position.weight[: ids.shape[1]]
        return self.head(self.norm(self.blocks(x)))

    def empty_caches(self, batch: int) -> list[Cache]:
        """Return a cache of zeros for each block."""
        empty = mg.zeros((batch, *self.cache_shape), device=self.position.weight.device)
        return [[empty, empty] for _ in self.blocks]

    def read(self, ids: mg.Tensor, at: mg.Tensor, caches: list[Cache]) -> tuple[mg.Tensor, list[Cache]]:
        """Read one character of each sequence: the ids `(batch,)` at position `at`.

        Return the scores `(batch, characters)` that `forward` would give at that position, and the updated caches.
        """
        x = (self.character(ids) + self.position(at))[:, None]
        filled = []
        for block, cache in zip(self.blocks, caches):
            x, cache = block.read(x, at, cache)
            filled.append(cache)
        return self.head(self.norm(x[:, 0])), filled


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


# Read the text, and give each distinct character an id. The last tenth is held out, to measure the loss on unseen text.
sources = sorted(Path(mg.__file__).parent.rglob("*.py"))
text = "".join(read_text(str(path)) for path in (sources if args.text is None else [args.text]))
least = 10 * (args.context + 1)  # the held-out tenth must hold one whole passage
if len(text) < least:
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
# Weight decay is turned off for the biases and the norms' scales, since pulling those towards zero only does harm.
opt = config.init().add_group(lambda path, p: p.ndim < 2, optim.AdamWConfig(beta2=0.99, weight_decay=None))
warm = args.steps // 10
schedule = optim.schedules.warmup(optim.schedules.cosine(args.lr, args.steps - warm, end=args.lr / 10), warm)
accumulator = optim.GradientsAccumulator()
print(f"{len(text):,} characters of {len(alphabet)} kinds; {sum(p.size for p in model.parameters()):,} parameters")


def passages(source: np.ndarray, starts: np.ndarray) -> mg.Tensor:
    """Return a row of `context + 1` ids from each start: the inputs, and one more for the last label."""
    return mg.tensor(source[starts[:, None] + np.arange(args.context + 1)], device=args.device)


def loss_on(batch: mg.Tensor) -> mg.Tensor:
    """Return the mean loss of predicting each character of the passages from the characters before it."""
    return F.cross_entropy(model(batch[:, :-1]), batch[:, 1:], axis=-1)


@mg.jit
def accumulate(batch: mg.Tensor) -> mg.Tensor:
    """Add one micro-batch's gradients to the accumulator, and return its loss. The weights do not change yet."""
    loss = loss_on(batch)
    accumulator.accumulate(model, loss.backward(), weight=len(batch))
    return loss


@mg.jit
def update() -> None:
    """Update the weights with the accumulated gradients."""
    opt.step(schedule, model, accumulator.grads())


# These facts are saved with the checkpoint, so that a run resumes only with the same sizes and the same text.
run = {**sizes, "text": hashlib.sha256(text.encode()).hexdigest()}
if Path(args.checkpoint).exists():
    afresh = "To start afresh, delete it or give another --checkpoint."
    try:
        saved = mg.load_checkpoint(args.checkpoint, random_state=False)
        if changed := [name for name in run if not isinstance(saved, dict) or saved.get(name) != run[name]]:
            raise SystemExit(f"'{args.checkpoint}' is from a run with different {', '.join(changed)}. {afresh}")
        # This restores the random state too, so the run goes on with the passages that it would have drawn anyway.
        mg.load_checkpoint(args.checkpoint, model=model, optimizer=opt)
    except (OSError, mg.CheckpointError) as error:
        raise SystemExit(f"{error} {afresh}") from None
    print(f"Resuming '{args.checkpoint}' at step {opt.step_count}")

# Ctrl-C only sets a flag, which the loop reads between updates. So a checkpoint never holds half of an update.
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
    """Read a window of `context` ids in order, and return the id that the model draws after each position.

    Where the window holds -1, the model reads the id that it has just drawn, and so continues its own text.
    """

    def read_and_draw(
        carry: tuple[mg.Tensor, list[Cache]], row: tuple[mg.Tensor, mg.Tensor]
    ) -> tuple[object, mg.Tensor]:
        drawn, caches = carry
        at, given = row
        scores, caches = model.read(mg.where(given < 0, drawn, given)[None], at, caches)
        drawn = mg.random.categorical(logits=scores[0] / temperature)
        return (drawn, caches), drawn

    first_carry = window[0], model.empty_caches(1)
    positions = mg.arange(len(window), device=window.device)
    return mg.scan(read_and_draw, first_carry, (positions, window))[1]


def write(start: list[int], length: int) -> list[int]:
    """Return the ids of `start`, followed by `length` more ids that the model writes."""
    written = list(start)
    known = start[-args.context :]
    while len(written) < len(start) + length:
        window = mg.tensor(known + [-1] * (args.context - len(known)), device=args.device)
        drawn = fill(window, args.temperature).tolist()
        written += drawn[len(known) - 1 :]  # the first new id is the one that was drawn after the last known id
        # A cached key depends on its character's position, so the window cannot slide along one character at a time.
        # Instead, a full window jumps: its later half is read again from position 0, which frees the rest for new text.
        known = written[-max(1, args.context // 2) :]
    return written[: len(start) + max(0, length)]


mg.seed(args.seed)
with mg.no_grad():
    held_out = passages(held_out_ids, np.linspace(0, len(held_out_ids) - args.context - 1, 64).astype(int))
    print(f"Held-out loss: {loss_on(held_out):.3f} nats a character; blind guessing has {np.log(len(alphabet)):.3f}\n")
    written = write([id_of[character] for character in prompt], args.length)
sample = "".join(alphabet[i] for i in written)
print(sample.encode(sys.stdout.encoding, "replace").decode(sys.stdout.encoding))  # not every terminal is UTF-8
