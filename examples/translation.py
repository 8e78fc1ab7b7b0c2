"""Translate numbers from English words into German, with attention, on padded batches. Needs matplotlib."""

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
parser.add_argument("--seed", type=int, default=0, help="for the sentences, the weights and the shuffling")
parser.add_argument("--device", default="cpu", help="where to train, such as cpu or cuda")
parser.add_argument("--out", default="translation.png", help="where the picture goes")
args = parser.parse_args()
if not (args.epochs > 0 and args.lr > 0 and 0 < args.number < 10**6):
    parser.error("--epochs and --lr must be above 0, and --number from 1 to 999999")
if not Path(args.out).parent.is_dir() or Path(args.out).suffix not in (".png", ".svg", ".pdf"):
    parser.error(f"--out must be a .png, .svg or .pdf file in a folder that exists, not '{args.out}'")
try:
    mg.zeros((), device=args.device)
except mg.DeviceError as error:
    parser.error(str(error))
try:
    from matplotlib.figure import Figure
except ImportError:
    raise SystemExit("This example draws with matplotlib. In the clone, run: pip install '.[plot]'") from None

# Each language's words for 1 to 19, for 20 to 90, and for 100 and 1000. German's are split into their parts.
ENGLISH = """one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen
    eighteen nineteen twenty thirty forty fifty sixty seventy eighty ninety hundred thousand""".split()  # noqa: SIM905
GERMAN = """ein zwei drei vier fünf sechs sieben acht neun zehn elf zwölf dreizehn vierzehn fünfzehn sechzehn siebzehn
    achtzehn neunzehn zwanzig dreißig vierzig fünfzig sechzig siebzig achtzig neunzig hundert tausend""".split()  # noqa: SIM905
WORDS = ["<pad>", "<start>", "<end>", "und", "eins", *ENGLISH, *GERMAN]
PAD, START, END, LONGEST = 0, 1, 2, 12


def spell(n: int, words: Sequence[str]) -> list[str]:
    for size, word in ((1000, words[-1]), (100, words[-2])):
        if n >= size:
            return [*spell(n // size, words), word, *spell(n % size, words)]
    if n < 20:
        return [words[n - 1]] if n else []
    tens, ones = [words[17 + n // 10]], spell(n % 10, words)
    return [*ones, "und", *tens] if ones and words is GERMAN else tens + ones  # "one and twenty"


def pair(n: int) -> tuple[list[int], list[int]]:
    """The ids of the English words, and of the German ones."""
    *german, last = spell(n, GERMAN)
    german += ["eins" if last == "ein" else last, "<end>"]
    return [WORDS.index(word) for word in spell(n, ENGLISH)], [WORDS.index(word) for word in german]


def padded(numbers: Sequence[int]) -> tuple[mg.Tensor, ...]:
    """A batch of sources and one of targets. Rounding their lengths up spares compiling a step for each length."""
    sides = zip(*map(pair, numbers))
    return tuple(mg.data.pad_sequence(side, PAD, multiple_of=6).to(args.device) for side in sides)


class Translator(nn.Module):
    """An encoder and a decoder, which attends to the source before each word (Luong et al., 2015)."""

    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.words = nn.Embedding(len(WORDS), width, padding_idx=PAD)
        self.encoder = nn.GRU(width, width // 2, batch_first=True, bidirectional=True)
        self.decoder = nn.GRU(width, width, batch_first=True)
        self.attention = nn.MultiheadAttention(width, 1, batch_first=True)
        self.head = nn.Linear(2 * width, len(WORDS))

    def encode(self, source: mg.Tensor) -> tuple[mg.Tensor, mg.Tensor]:
        """A vector for each word, and the decoder's first state. With `lengths`, the padding changes neither."""
        memory, (forwards, backwards) = self.encoder(self.words(source), lengths=(source != PAD).sum(axis=1))
        return memory, mg.concatenate([forwards, backwards], axis=1)[None]

    def decode(
        self, before: mg.Tensor, state: mg.Tensor, memory: mg.Tensor, source: mg.Tensor
    ) -> tuple[mg.Tensor, ...]:
        """Scores for the word after each of `before`, the new state, and where the attention went."""
        thoughts, state = self.decoder(self.words(before), state)
        found, attention = self.attention(thoughts, memory, memory, key_padding_mask=source == PAD)
        assert attention is not None  # as need_weights is on
        return self.head(mg.concatenate([thoughts, found], axis=-1)), state, attention


mg.seed(args.seed)
rng = np.random.default_rng(args.seed % 2**32)
drawn = rng.integers(1, 10 ** rng.integers(2, 7, 10_000))  # with up to 2, 3, 4, 5 or 6 digits
numbers = rng.permutation(np.setdiff1d(drawn, args.number)).tolist()  # each once, so the test set is all new
train_set, test_set = numbers[:4000], [args.number, *numbers[4000:4499]]
loader = mg.data.DataLoader(train_set, batch_size=50, shuffle=True, collate_fn=padded)
model, opt = Translator().to(args.device), optim.AdamConfig().init()
schedule = optim.schedules.cosine(args.lr, args.epochs * len(loader))


@mg.jit
def step(source: mg.Tensor, target: mg.Tensor) -> mg.Tensor:
    memory, state = model.encode(source)
    before = F.pad(target, (1, -1), value=START)  # in training, the decoder reads the right words, one step late
    loss = F.cross_entropy(model.decode(before, state, memory, source)[0], target, ignore_index=PAD, axis=-1)
    opt.step(schedule, model, loss.backward())
    return loss


@mg.jit
@mg.no_grad()
def translate(source: mg.Tensor) -> tuple[mg.Tensor, mg.Tensor]:
    """The likeliest word at each step, given its own words so far, and the attention. Steps are the first axis."""
    memory, state = model.encode(source)

    def write(carry: tuple[mg.Tensor, mg.Tensor], _: None) -> tuple[tuple[mg.Tensor, mg.Tensor], tuple[mg.Tensor, ...]]:
        before, state = carry
        scores, state, attention = model.decode(before, state, memory, source)
        word = mg.where((before == END) | (before == PAD), PAD, scores.argmax(axis=-1))
        return (word, state), (word[:, 0], attention[:, 0])

    return mg.scan(write, (mg.full((len(source), 1), START, device=source.device), state), length=LONGEST)[1]


progress = trange(args.epochs, desc="training", unit="epoch")
for _epoch in progress:
    progress.set_postfix(loss=f"{np.mean([step(*batch).item() for batch in loader]):.4f}", refresh=False)

source, target = padded(test_set)
written, attention = translate(source)
accuracy = (target == written.T).all(axis=1).mean()
english, german = ([WORDS[i] for i in ids.tolist() if i != PAD] for ids in (source[0], written[:, 0]))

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
