"""Building exported C into a program, and calling it."""

import functools
import re
import subprocess
import tempfile

import numpy as np

import minigrad as mg
from tests.helpers import lacking, program_path

STRICT = ["-Wall", "-Wextra", "-Wpedantic", "-Werror"]
SANITIZED = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
LANGUAGES = {"gcc": ["-std=c99"], "clang": ["-std=c11"], "g++": ["-xc++", "-std=c++11"], "clang++": ["-xc++"]}
DTYPES = {"float": "float32", "double": "float64"}

# The program reads each call's inputs from stdin, and writes its status and outputs. Each array has a block of its
# own on the heap, so that the sanitizers see any access beyond it.
MAIN = """
#include <stdio.h>
#include <stdlib.h>
#include "{header}"
int main(void) {{
    const size_t sizes[] = {{{sizes}0}};
    void *arrays[{count} + 1] = {{0}};
    for (int i = 0; i < {count}; i++) arrays[i] = calloc(sizes[i], 1);
    while (getchar() != EOF) {{
        for (int i = 0; i < {inputs}; i++) if (fread(arrays[i], 1, sizes[i], stdin) != sizes[i]) abort();
        const int32_t status = {name}({arguments});
        fwrite(&status, 4, 1, stdout);
        for (int i = {inputs}; i < {count}; i++) fwrite(arrays[i], 1, sizes[i], stdout);
    }}
    for (int i = 0; i < {count}; i++) free(arrays[i]);
    return 0;
}}
"""


@functools.cache
def has_sanitizers(compiler):
    with tempfile.TemporaryDirectory() as folder:
        command = [compiler, *SANITIZED, "-x", "c", "-", "-o", f"{folder}/empty"]
        return not subprocess.run(command, input=b"int main(void) { return 0; }", capture_output=True).returncode


def compile_with(compiler, *arguments):
    program_path(compiler)
    if SANITIZED[0] in arguments and not has_sanitizers(compiler):
        lacking(f"the sanitizers' libraries for {compiler}")
    done = subprocess.run(
        [compiler, *LANGUAGES[compiler], *STRICT, *map(str, arguments)], capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, ""), done.stderr[:3000]


class Program:
    """An exported function, built into a program. Everything that it knows of the function comes from the header."""

    def __init__(self, source, compiler="gcc", flags=("-O0", *SANITIZED)):
        header = source.with_suffix(".h").read_text()
        name, listed = re.search(r"(?m)^int (\w+)\((.*)\);", header).groups()
        parameters = re.findall(r"(const )?(\w+) \*(\w+)", listed)
        shapes = [re.search(rf"\*   {each} +(.*)", header)[1] for _, _, each in parameters]
        self.types = [
            np.dtype((DTYPES.get(kind, kind.removesuffix("_t")), tuple(map(int, re.findall(r"\d+", shape)))))
            for (_, kind, _), shape in zip(parameters, shapes)
        ]
        self.inputs, self.path = sum(bool(const) for const, _, _ in parameters), source.parent / "program"
        (main := source.parent / "caller.c").write_text(
            MAIN.format(
                header=source.with_suffix(".h").name,
                name=name,
                sizes="".join(f"{each.itemsize}, " for each in self.types),
                count=len(parameters),
                inputs=self.inputs,
                arguments=", ".join(f"({kind} *)arrays[{i}]" for i, (_, kind, _) in enumerate(parameters)),
            )
        )
        compile_with(compiler, *flags, main, source, "-o", self.path, "-lm")

    def run(self, calls):
        """Make all the calls in one process, and return the status and the outputs of each."""
        data = b""
        for args in calls:
            leaves = zip(mg.tree.leaves(args), self.types[: self.inputs], strict=True)
            data += b"." + b"".join(
                np.asarray(x.numpy() if isinstance(x, mg.Tensor) else x, kind.base).tobytes() for x, kind in leaves
            )
        done = subprocess.run([self.path], input=data, capture_output=True, timeout=60)
        assert (done.returncode, done.stderr) == (0, b""), done.stderr.decode()[:3000]
        record = np.dtype([("", "int32"), *(("", each) for each in self.types[self.inputs :])])
        return [(int(status), outputs) for status, *outputs in np.frombuffer(done.stdout, record, len(calls))]

    def __call__(self, *args):
        ((status, outputs),) = self.run([args])
        assert status == 0
        return outputs


def exported(f, args, folder, **options):
    mg.export(f, args, folder / "model.c")
    return Program(folder / "model.c", **options)
