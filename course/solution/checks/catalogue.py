"""The labs and their tasks, in order. The check of task 3.2 is the function `check_3_2` in `lab03.py`."""

from typing import NamedTuple


class Task(NamedTuple):
    number: str  # such as "3.2". A lab's last task, such as "3.5", is its milestone.
    title: str
    points: int
    needs_compiler: bool = False

    @property
    def lab(self) -> "Lab":
        return LABS[int(self.number.partition(".")[0]) - 1]

    @property
    def is_milestone(self) -> bool:
        return self == self.lab.tasks[-1]


class Lab(NamedTuple):
    number: int
    title: str
    text: str  # the file in labs/
    files: list[str]  # the files in engine/ that have this lab's gaps
    builds_on: list[int]  # the labs whose code this lab calls
    tasks: list[Task]


LABS = [
    Lab(
        1,
        "Finite differences",
        "01-finite-differences.md",
        files=["finite_differences.py"],
        builds_on=[],
        tasks=[
            Task("1.1", "the central difference", 2),
            Task("1.2", "a numerical gradient", 2),
            Task("1.3", "the relative error", 2),
            Task("1.4", "a gradient check", 2),
            Task("1.5", "milestone: fit a curve, and catch a wrong rule", 2),
        ],
    ),
    Lab(
        2,
        "Tensors and the tape",
        "02-tape.md",
        files=["tensors.py"],
        builds_on=[],
        tasks=[
            Task("2.1", "a tensor with an id", 2),
            Task("2.2", "running and recording an op", 2),
            Task("2.3", "turning the recording off", 2),
            Task("2.4", "reading the tape", 2),
            Task("2.5", "milestone: print a tape, and replay it", 2),
        ],
    ),
    Lab(
        3,
        "The backward sweep",
        "03-backward.md",
        files=["elementwise.py", "backward.py"],
        builds_on=[2],
        tasks=[
            Task("3.1", "the rules of arithmetic", 2),
            Task("3.2", "the rules of functions", 2),
            Task("3.3", "a gradient map", 1),
            Task("3.4", "the sweep", 3),
            Task("3.5", "milestone: learn XOR", 2),
        ],
    ),
    Lab(
        4,
        "Broadcasting, sums and matrix products",
        "04-arrays.md",
        files=["array_ops.py"],
        builds_on=[2, 3],
        tasks=[
            Task("4.1", "reshape and transpose", 2),
            Task("4.2", "sum and mean", 2),
            Task("4.3", "undoing a broadcast", 2),
            Task("4.4", "the matrix product", 2),
            Task("4.5", "milestone: 90% of the digits, by least squares", 2),
        ],
    ),
    Lab(
        5,
        "Modules and the cross-entropy",
        "05-modules.md",
        files=["nn.py"],
        builds_on=[2, 3, 4],
        tasks=[
            Task("5.1", "finding the parameters", 2),
            Task("5.2", "initial weights", 1),
            Task("5.3", "a linear layer", 1),
            Task("5.4", "a stable log-softmax", 2),
            Task("5.5", "the cross-entropy", 2),
            Task("5.6", "milestone: 95% of the digits, with a hidden layer", 2),
        ],
    ),
    Lab(
        6,
        "Optimizers",
        "06-optimizers.md",
        files=["optim.py"],
        builds_on=[2, 3, 4, 5],
        tasks=[
            Task("6.1", "SGD with momentum", 2),
            Task("6.2", "RMSProp", 2),
            Task("6.3", "AdamW", 2),
            Task("6.4", "the adaptor's step", 2),
            Task("6.5", "milestone: 97% of the digits", 2),
        ],
    ),
    Lab(
        7,
        "Several devices",
        "07-devices.md",
        files=["parallel.py", "grad_adaptor.py"],
        builds_on=[2, 3, 4, 5, 6],
        tasks=[
            Task("7.1", "the sizes of the shards", 1),
            Task("7.2", "a replica of a model", 2),
            Task("7.3", "combining the gradients", 3),
            Task("7.4", "each shard's gradients", 2),
            Task("7.5", "milestone: three devices train as one does", 2),
        ],
    ),
    Lab(
        8,
        "Convolution and pooling",
        "08-convolution.md",
        files=["convolution.py"],
        builds_on=[2, 3, 4, 5, 6],
        tasks=[
            Task("8.1", "picking rows, and adding them back", 2),
            Task("8.2", "windows", 2),
            Task("8.3", "convolution", 2),
            Task("8.4", "max pooling", 2),
            Task("8.5", "milestone: 90% of the digits, wherever they are", 2),
        ],
    ),
    Lab(
        9,
        "Attention and a language model",
        "09-attention.md",
        files=["attention.py"],
        builds_on=[2, 3, 4, 5, 6, 8],
        tasks=[
            Task("9.1", "layer norm", 1),
            Task("9.2", "causal attention", 2),
            Task("9.3", "several heads", 2),
            Task("9.4", "the language model", 2),
            Task("9.5", "the next token's loss", 1),
            Task("9.6", "milestone: answer questions on a story", 2),
        ],
    ),
    Lab(
        10,
        "Second derivatives, and a compiler",
        "10-compiler.md",
        files=["transforms.py", "compiler.py"],
        builds_on=[2, 3, 4],
        tasks=[
            Task("10.1", "a gradient that has a gradient", 2),
            Task("10.2", "a Hessian-vector product", 1),
            Task("10.3", "tracing a step", 1),
            Task("10.4", "an element's place in memory", 2),
            Task("10.5", "C for an op", 2, needs_compiler=True),
            Task("10.6", "milestone: a compiled step solves a differential equation", 2, needs_compiler=True),
        ],
    ),
]
TASKS = {task.number: task for lab in LABS for task in lab.tasks}
