"""The IR as text, for `MINIGRAD_SHOW_IR=1` and for the messages of `verifier.py`. Each op takes one line:

    t1: float32[4, 2] = matmul(argument0[4, 3], weight[3, 2 by 1, 3])

The brackets hold a value's shape. The numbers after "by" are its strides, which are shown only if the value is not in
row-major order, and a number after "from" is its offset. Temporaries are called `t0`, `t1` and so on.

A loop's *carry* is a value that each iteration hands on to the next. Its starting value is assigned above the loop,
and a line that begins with "next" gives its new value. `row_of(x)` is the row of `x` for the current iteration.
"""

from __future__ import annotations

from collections import Counter

from minigrad.compiler.c_text import indent
from minigrad.compiler.ir import Buffer, Kind, Op, Value
from minigrad.compiler.lowered_loops import Body, body_of
from minigrad.graph.layouts import Layout


class OpWriter:
    """Writes ops as text. It names each buffer when it first meets that buffer, and keeps to that name."""

    def __init__(self) -> None:
        self._names: dict[Buffer, str] = {}
        self._counts = Counter[str]()  # how many names have been made from each stem

    def name(self, buffer: Buffer) -> str:
        if buffer not in self._names:
            self._names[buffer] = self._new_name(buffer)
        return self._names[buffer]

    def _new_name(self, buffer: Buffer) -> str:
        # A buffer that lies inside another, its `parent`, is named after it. If it moves by a `counter_stride` in each
        # iteration of a loop, it is the current row. Otherwise it is a carry.
        if buffer.parent is not None:
            return f"row_of({self.name(buffer.parent)})" if buffer.counter_stride else self.name(buffer.parent)
        if buffer.kind is Kind.CONSTANT and buffer.array is not None and buffer.size == 1:
            return str(buffer.array[0])
        stem = "t" if buffer.kind is Kind.TEMPORARY else (buffer.name or buffer.kind.name.lower())
        number = self._counts[stem]
        self._counts[stem] += 1
        return stem if buffer.kind is Kind.STATE and not number else f"{stem}{number}"

    def value(self, value: Value) -> str:
        """Return a value as text, such as `weight[3, 2 by 1, 3]`."""
        shape, strides, offset = value.layout
        text = _listed(shape)
        if strides != Layout.dense(shape).strides:
            text += f" by {_listed(strides)}"
        if offset:
            text = f"{text} from {offset}".lstrip()
        return f"{self.name(value.buffer)}[{text}]" if text else self.name(value.buffer)

    def lines(self, ops: list[Op]) -> list[str]:
        """Return a line for each op. The body of a loop is indented below the loop's first line."""
        lines = []
        for op in ops:
            body = body_of(op)
            lines += self._loop(body) if body else [self._op(op)]
        return lines

    def _op(self, op: Op) -> str:
        arguments = [self.value(x) for x in op.inputs]
        arguments += [f"{name}={value}" for name, value in op.attrs.items() if _is_worth_showing(name, value)]
        outputs = ", ".join(f"{self.name(x.buffer)}: {x.dtype}[{_listed(x.shape)}]" for x in op.outputs)
        return f"{outputs} = {op.primitive.name}({', '.join(arguments)})"

    def _loop(self, body: Body) -> list[str]:
        before = [f"{self.name(carry.last.buffer)} = {self.value(carry.start)}" for carry in body.carries]
        inside = self.lines(body.ops)
        inside += [f"row_of({self.name(stack.buffer)}) = {self.value(row)}" for row, stack in body.stacks]
        inside += [f"next {self.name(carry.last.buffer)} = {self.value(carry.new)}" for carry in body.carries]
        return [*before, self.head_of(body), *indent(inside)]

    def head_of(self, body: Body) -> str:
        """Return the first line of a loop, such as "loop 5 times, backwards:"."""
        head = "loop" if body.length is None else f"loop {body.length} times"
        if body.reverse:
            head += ", backwards"
        if body.stops:
            keep_going = body.carries[1]  # the first carry counts the iterations, and the second is this flag
            head += f", while {self.name(keep_going.last.buffer)}"
        return f"{head}:"


def _listed(numbers: tuple[int, ...]) -> str:
    return ", ".join(map(str, numbers))


def _is_worth_showing(name: str, value: object) -> bool:
    """Leave out a dtype, which the result's type shows already, and a function, which prints as an address."""
    return name != "dtype" and not callable(value)


def as_text(ops: list[Op]) -> str:
    return "\n".join(OpWriter().lines(ops))
