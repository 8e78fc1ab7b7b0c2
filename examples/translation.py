"""Translate numbers from English words into German, with attention, on padded batches. Needs matplotlib.

This example teaches a sequence-to-sequence model, and how to batch sentences of different lengths by padding them. An
encoder reads the English words, and gives a vector for each. A decoder then writes the German one word at a time, and
attention lets it look back at the English words that matter for the next word. The order differs, since German says
"one and twenty" for 21, and the picture shows how the attention follows that.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from tqdm import trange

import minigrad as mg
from minigrad import nn, optim
from minigrad.nn import functional as F

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
parser.add_argument("--epochs", type=int, default=5, help="passes over 4,000 pairs of sentences")
parser.add_argument("--lr", type=float, default=0.01, help="the first step's learning rate")
parser.add_argument("--number", type=int, default=342_517, help="the number to show, from 1 to 999999")
parser.add_argument("--seed", type=int, default=0, help="random seed for the sentences, the weights and the shuffling")
parser.add_argument("--device", default="cpu", help="where to train, such as cpu or cuda")
parser.add_argument("--out", default="translation.png", help="where the picture goes")
args = parser.parse_args()
if not (args.epochs > 0 and args.lr > 0 and 0 < args.number < 10**6):
    parser.error("--epochs and --lr must be above 0, and --number from 1 to 999999")
if not Path(args.out).parent.is_dir() or Path(args.out).suffix not in (".png", ".svg", ".pdf"):
    parser.error(f"--out must be a .png, .svg or .pdf file in a folder that exists, not '{args.out}'")
try:
    mg.zeros((), device=args.device)  # fail now, with a clear message, if the device is not available
except mg.DeviceError as error:
    parser.error(str(error))
try:
    from matplotlib.figure import Figure
except ImportError:
    raise SystemExit("This example draws with matplotlib. In the clone, run: pip install '.[plot]'") from None

# Each language's words for 1 to 19, for the tens from 20 to 90, and for 100 and 1000. German joins these parts into one
# long word, but here they stay separate.
ENGLISH = """one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen
    eighteen nineteen twenty thirty forty fifty sixty seventy eighty ninety hundred thousand""".split()  # noqa: SIM905
GERMAN = """ein zwei drei vier fünf sechs sieben acht neun zehn elf zwölf dreizehn vierzehn fünfzehn sechzehn siebzehn
    achtzehn neunzehn zwanzig dreißig vierzig fünfzig sechzig siebzig achtzig neunzig hundert tausend""".split()  # noqa: SIM905
WORDS = ["<pad>", "<start>", "<end>", "und", "eins", *ENGLISH, *GERMAN]
PAD, START, END = 0, 1, 2  # a word's id is its index in WORDS
LONGEST = 12  # the most words in a translation, with its <end>


def spell(n: int, words: Sequence[str]) -> list[str]:
    """Return the words for the number `n`, in the language of `words`, which is ENGLISH or GERMAN."""
    for size, word in ((1000, words[-1]), (100, words[-2])):
        if n >= size:
            return [*spell(n // size, words), word, *spell(n % size, words)]
    if n < 20:
        return [words[n - 1]] if n else []
    tens = [words[17 + n // 10]]  # the word for 20 is at index 19
    ones = spell(n % 10, words)
    return [*ones, "und", *tens] if ones and words is GERMAN else tens + ones  # German says "one and twenty"


def pair(n: int) -> tuple[list[int], list[int]]:
    """Return the ids of the English words for `n`, and the ids of its German words followed by <end>."""
    *german, last = spell(n, GERMAN)
    german += ["eins" if last == "ein" else last, "<end>"]
    return [WORDS.index(word) for word in spell(n, ENGLISH)], [WORDS.index(word) for word in german]


def padded(numbers: Sequence[int]) -> tuple[mg.Tensor, ...]:
    """Return a batch of English sources and a batch of German targets, each padded with PAD to a common length.

    mg.jit compiles the step for each new shape, so the lengths are rounded up to a multiple of 6 to keep the shapes
    few.
    """
    sides = zip(*map(pair, numbers))
    return tuple(mg.data.pad_sequence(side, PAD, multiple_of=6).to(args.device) for side in sides)


class Translator(nn.Module):
    """A recurrent encoder, and a recurrent decoder that attends to the source for each word (Luong et al., 2015)."""

    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.words = nn.Embedding(len(WORDS), width, padding_idx=PAD)
        self.encoder = nn.GRU(width, width // 2, batch_first=True, bidirectional=True)
        self.decoder = nn.GRU(width, width, batch_first=True)
        self.attention = nn.MultiheadAttention(width, 1, batch_first=True)
        self.head = nn.Linear(2 * width, len(WORDS))

    def encode(self, source: mg.Tensor) -> tuple[mg.Tensor, mg.Tensor]:
        """Return the memory, which has a vector for each source word, and the decoder's first state.

        Passing `lengths` to the encoder keeps the padding from affecting either result.
        """
        memory, (forwards, backwards) = self.encoder(self.words(source), lengths=(source != PAD).sum(axis=1))
        return memory, mg.concatenate([forwards, backwards], axis=1)[None]

    def decode(
        self, previous: mg.Tensor, state: mg.Tensor, memory: mg.Tensor, source: mg.Tensor
    ) -> tuple[mg.Tensor, ...]:
        """Return scores for the word after each German word in `previous`, the new state, and the attention weights."""
        queries, state = self.decoder(self.words(previous), state)
        context, attention = self.attention(queries, memory, memory, key_padding_mask=source == PAD)
        assert attention is not None  # the layer returns its weights unless need_weights is False
        return self.head(mg.concatenate([queries, context], axis=-1)), state, attention


mg.seed(args.seed)
rng = np.random.default_rng(args.seed % 2**32)
# Draw numbers of up to 2, 3, 4, 5 or 6 digits, so that short sentences are common too.
drawn = rng.integers(1, 10 ** rng.integers(2, 7, 10_000))
# Keep each number only once, so that no sentence of the test set is seen in training.
numbers = rng.permutation(np.setdiff1d(drawn, args.number)).tolist()
train_set, test_set = numbers[:4000], [args.number, *numbers[4000:4499]]
loader = mg.data.DataLoader(train_set, batch_size=50, shuffle=True, collate_fn=padded)
model = Translator().to(args.device)
opt = optim.AdamConfig().init()
schedule = optim.schedules.cosine(args.lr, args.epochs * len(loader))


@mg.jit
def step(source: mg.Tensor, target: mg.Tensor) -> mg.Tensor:
    memory, state = model.encode(source)
    # In training, the decoder reads the correct words, shifted by one place, rather than its own guesses. This is known
    # as teacher forcing.
    previous = F.pad(target, (1, -1), value=START)
    loss = F.cross_entropy(model.decode(previous, state, memory, source)[0], target, ignore_index=PAD, axis=-1)
    opt.step(schedule, model, loss.backward())
    return loss


@mg.jit
@mg.no_grad()
def translate(source: mg.Tensor) -> tuple[mg.Tensor, mg.Tensor]:
    """Translate by writing the likeliest word each time, and feeding that word back to the decoder.

    Return the ids of the words, `(LONGEST, batch)`, and the attention weights, `(LONGEST, batch, source length)`.
    """
    memory, state = model.encode(source)

    def write(carry: tuple[mg.Tensor, mg.Tensor], _: None) -> tuple[tuple[mg.Tensor, mg.Tensor], tuple[mg.Tensor, ...]]:
        """Write one word. mg.scan passes the first result to the next iteration, and stacks the second."""
        previous, state = carry
        scores, state, attention = model.decode(previous, state, memory, source)
        # The loop has a fixed length, so a sentence that has ended goes on with padding.
        word = mg.where((previous == END) | (previous == PAD), PAD, scores.argmax(axis=-1))
        return (word, state), (word[:, 0], attention[:, 0])

    return mg.scan(write, (mg.full((len(source), 1), START, device=source.device), state), length=LONGEST)[1]


progress = trange(args.epochs, desc="training", unit="epoch")
for _epoch in progress:
    progress.set_postfix(loss=f"{np.mean([step(*batch).item() for batch in loader]):.4f}", refresh=False)

source, target = padded(test_set)
written, attention = translate(source)
accuracy = (target == written.T).all(axis=1).mean()
english, german = ([WORDS[i] for i in ids.tolist() if i != PAD] for ids in (source[0], written[:, 0]))

# Draw the results.
figure = Figure(figsize=(6, 5.5), layout="constrained")
plane = figure.subplots()
shades = plane.imshow(attention[: len(german), 0, : len(english)].numpy(), cmap="Blues", vmin=0, vmax=1)
plane.set_xticks(range(len(english)), english, rotation=45, ha="right")
plane.set_yticks(range(len(german)), german)
plane.set(title="Where the decoder looks for each word")
figure.colorbar(shades, label="share of the attention")
figure.savefig(args.out, dpi=90)
print(f"Saved {args.out}\n{' '.join(english)} -> {' '.join(german)}")
print(f"New sentences with every word right: {accuracy:.1%}")
