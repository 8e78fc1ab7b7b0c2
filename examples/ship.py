"""Train a digit reader, export it to C and to ONNX, and classify a digit from a ten-line C program.

This example teaches how to run a trained model without Python. `mg.export` runs the model once on an example input, and
writes its ops and its weights to a file. A .c file needs only a C compiler. An .onnx file is in a standard format for
models, which programs such as ONNX Runtime can run. The ONNX half needs `pip install onnx onnxruntime`.
"""

import argparse
import importlib.util
import shutil
import subprocess
import sys
from pathlib import Path

import minigrad as mg
from minigrad import nn, optim
from minigrad.nn import functional as F

# A C program that reads 64 pixels, calls the exported function `digits`, and prints the digit with the highest score.
PROGRAM = r"""#include <stdio.h>
#include "digits.h"
int main(void) {
    float pixels[64], scores[10];
    int best = 0;
    for (int i = 0; i < 64; i++) if (scanf("%f", &pixels[i]) != 1) return 1;
    if (digits(pixels, scores) != 0) return 2;
    for (int i = 1; i < 10; i++) if (scores[i] > scores[best]) best = i;
    printf("%d\n", best);
}
"""

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
parser.add_argument("--epochs", type=int, default=150, help="passes over the training set")
parser.add_argument("--seed", type=int, default=0, help="random seed for the weights, the dropout and the shuffling")
parser.add_argument("--out", type=Path, default=Path("shipped"), help="the folder for the files")
args = parser.parse_args()
try:
    args.out.mkdir(exist_ok=True)
except OSError as error:
    parser.error(f"--out must be a folder, or a new name in one: {error}")

mg.seed(args.seed)
(x_train, y_train), (x_test, y_test) = mg.data.digits()
model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Dropout(0.3), nn.Linear(256, 10))
opt = optim.AdamWConfig().init()


@mg.jit
def step(x: mg.Tensor, y: mg.Tensor, lr: float) -> mg.Tensor:
    loss = F.cross_entropy(model(x), y)
    opt.step(lr, model, loss.backward())
    return loss


loader = mg.data.DataLoader(x_train, y_train, batch_size=64, shuffle=True)
for epoch in range(args.epochs):
    step.for_each(loader, 3e-3 * (1 - epoch / args.epochs))
# Switch to evaluation mode, or the dropout would be exported too.
model.eval()
print(f"minigrad: {(model(x_test).argmax(axis=1) == y_test).mean():.2%} of the test digits are right")

# Exported C has the shapes of the example input, so this file takes one digit at a time.
mg.export(model, (x_test[:1],), args.out / "digits.c")
(args.out / "classify.c").write_text(PROGRAM)
compilers = [[name] for name in ("cc", "gcc", "clang") if shutil.which(name)]
if importlib.util.find_spec("ziglang"):
    compilers.append([sys.executable, "-m", "ziglang", "cc"])
program = args.out.resolve() / ("classify.exe" if sys.platform == "win32" else "classify")
# Try each compiler until one works. A new Mac has cc, gcc and clang on its path, although none of them can compile.
for compiler in compilers:
    build = [*compiler, "-O2", "classify.c", "digits.c", "-o", program.name, "-lm"]
    if subprocess.run(build, cwd=args.out).returncode == 0:
        pixels = " ".join(map(str, x_test[0]))
        guess = subprocess.run([program], input=pixels, text=True, capture_output=True, check=True).stdout.strip()
        print(f"{args.out / 'classify.c'} with digits.c: reads {guess}, is {y_test[0]}")
        break
else:
    print(f"Wrote {args.out / 'digits.c'}. To build it, get a C compiler: pip install ziglang")

if importlib.util.find_spec("onnx") and importlib.util.find_spec("onnxruntime"):
    import onnxruntime

    # With dynamic_batch, the file accepts any number of digits at once.
    mg.export(model, (x_test[:1],), args.out / "digits.onnx", dynamic_batch=True)
    session = onnxruntime.InferenceSession(args.out / "digits.onnx")
    (scores,) = session.run(None, {"x": x_test})
    print(f"{args.out / 'digits.onnx'} in ONNX Runtime: {(scores.argmax(axis=1) == y_test).mean():.2%}")
else:
    print("For the ONNX half: pip install onnx onnxruntime")
