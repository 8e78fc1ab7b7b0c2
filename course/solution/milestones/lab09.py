"""Train a language model on tiny stories that end in a question. To answer, it must look back at the right word."""

import numpy as np

from engine.attention import LanguageModel, next_token_loss
from engine.optim import AdamWConfig
from engine.tensors import no_grad

ANIMALS = ["cat", "dog", "fox", "owl", "hen", "bee", "elk", "ant"]
COLOURS = ["red", "blue", "green", "grey", "pink", "brown"]
PLACES = ["barn", "wood", "field", "garden", "river", "town"]
QUESTIONS = ["who?", "colour?", "where?"]
WORDS = ["the", "sleeps", "eats", "in", *ANIMALS, *COLOURS, *PLACES, *QUESTIONS]
STEPS = 600


def stories(count: int, rng: np.random.Generator) -> np.ndarray:
    """Return stories such as "the red fox eats in the barn who? fox", with each word as its place in WORDS."""
    rows = []
    for _ in range(count):
        animal, colour, place, verb = (str(rng.choice(words)) for words in (ANIMALS, COLOURS, PLACES, WORDS[1:3]))
        kind = rng.integers(len(QUESTIONS))
        story = ["the", colour, animal, verb, "in", "the", place, QUESTIONS[kind], [animal, colour, place][kind]]
        rows.append([WORDS.index(word) for word in story])
    return np.array(rows)


def write_story(model: LanguageModel, rng: np.random.Generator) -> str:
    """Let the model write a story of its own, by drawing one word after another from its probabilities."""
    tokens = [WORDS.index("the")]
    for _ in range(8):
        logits = model(np.array([tokens])).data[0, -1]
        odds = np.exp(logits - logits.max())
        tokens.append(int(rng.choice(len(WORDS), p=odds / odds.sum())))
    return " ".join(WORDS[token] for token in tokens)


def run(rng: np.random.Generator) -> float:
    model = LanguageModel(len(WORDS), context=8, width=48, heads=8, rng=rng)
    optimizer = AdamWConfig(weight_decay=0.3).init()
    for step in range(STEPS):
        loss = next_token_loss(model, stories(32, rng))
        optimizer.step(0.005 * (1 - step / STEPS), model, loss.backward())
        if step % 200 == 0:
            print(f"step {step}: loss {float(loss.data):.3f}, and it writes: {write_story(model, rng)}")

    test = stories(300, rng)
    with no_grad():
        answers = model(test[:, :-1]).data[:, -1].argmax(axis=-1)
    score = float((answers == test[:, -1]).mean())
    print(f"In the end it writes: {write_story(model, rng)}")
    print(f"It answers {score:.1%} of 300 questions correctly.")
    return score


if __name__ == "__main__":
    run(np.random.default_rng(0))
