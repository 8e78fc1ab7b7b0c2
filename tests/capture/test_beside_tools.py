"""`mg.jit` under debuggers, coverage tools, IPython, linked installations and Pythons that it does not know."""

import json
import os
import subprocess
import sys
import sysconfig
import textwrap

import pytest

import minigrad as mg
from minigrad import nn, optim
from minigrad.guards import opcodes
from tests.helpers import ROOT, assert_close, need_a_compiler, python, python_runs

# This step reads state in a function that it calls, and uses the standard library as a typical step does.
PROGRAM = """\
import math
import minigrad as mg
from minigrad import nn, optim
from tests.helpers import python_runs
gain, model, opt = 1.0, nn.Linear(2, 1), optim.SGDConfig().init()
def scale(x):
    return x * gain
@mg.jit
def step(x):
    opt.step(0.1, model, model(x).sum().backward())
    total, _ = mg.scan(lambda carry, entry: (carry + entry, None), x[0] * 0, x)
    return scale(total) * math.sqrt(4) + mg.grad(lambda y: 0 * y.sum())(x)[0]
results = [step(mg.ones(2)).item() for _ in range(4)]
gain = 5.0
results += [step(mg.ones(2)).item() for _ in range(4)]
print("RESULTS", results, "RUNS", python_runs(step), flush=True)
"""
LINE_OF_THE_READ = PROGRAM.splitlines().index("    return x * gain") + 1
RIGHT = f"RESULTS {[4.0] * 4 + [20.0] * 4}"
RIGHT_AND_FAST = f"{RIGHT} RUNS 2\n"  # once for each gain


@pytest.fixture
def program(tmp_path):
    path = tmp_path / "train.py"
    path.write_text(PROGRAM)
    return path


@pytest.mark.slow
@pytest.mark.parametrize("what", ["base_prefix", pytest.param("prefix", marks=pytest.mark.slow)])
@pytest.mark.skipif(sys.platform == "win32", reason="making a link needs a privilege on Windows")
def test_an_installation_behind_a_link_replays(what, program, tmp_path):
    """Homebrew points `sys.base_prefix` at a link. An environment is started through one if its folder has moved."""
    need_a_compiler()
    link = tmp_path / "link"
    link.symlink_to(getattr(sys, what))
    interpreter = sys.executable
    if what == "prefix":
        interpreter = link / os.path.relpath(sys.executable, sys.prefix)
    else:
        (tmp_path / "sitecustomize.py").write_text(
            f"import sys\nsys.base_prefix = sys.base_exec_prefix = {str(link)!r}"
        )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT)])}
    done = subprocess.run([interpreter, "-W", "error", program], env=environment, capture_output=True, text=True)
    assert done.stdout == RIGHT_AND_FAST, done.stderr


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="making a link needs a privilege on Windows")
def test_a_standard_library_whose_files_are_links_replays(program, tmp_path):
    """Nix and Spack, and conda across disks, link each file by itself."""
    standard = sysconfig.get_path("stdlib")
    farm = tmp_path / "home" / os.path.relpath(standard, sys.base_prefix)
    farm.mkdir(parents=True)
    for name in os.listdir(standard):
        (farm / name).symlink_to(os.path.join(standard, name))
    assert python("-W", "error", program, PYTHONHOME=tmp_path / "home", PYTHONPATH=ROOT).stdout == RIGHT_AND_FAST


def under_pdb(program, commands):
    typed = "\n".join([*commands, *["continue"] * 10])
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    return subprocess.run([sys.executable, program], input=typed, env=environment, capture_output=True, text=True)


def test_a_breakpoint_of_pdb_does_not_make_a_step_stale(program):
    program.write_text(PROGRAM.replace("results = ", "breakpoint(); results = "))
    done = under_pdb(program, [f"break {program}:{LINE_OF_THE_READ}"])
    assert RIGHT in done.stdout, done.stderr
    assert "-> return x * gain" in done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("frozen", [False, True])
def test_pdb_can_start_inside_a_step_and_stops_once_at_each_line(frozen, program):
    source = PROGRAM.replace(
        "    return x * gain", "    if not stops: stops.append(1); breakpoint()\n    y = x\n    return y * gain"
    )
    source = source.replace("@mg.jit", f"stops = []\n@mg.jit(frozen={frozen})")
    program.write_text(source.replace("gain = 5.0", "gain = 1.0") if frozen else source)
    done = under_pdb(program, ["next", "next", "next"])
    assert (f"RESULTS {[4.0] * 8}" if frozen else RIGHT) in done.stdout, done.stderr
    assert done.stdout.count("-> y = x") == 1


class Editor:
    """Plays the part of VS Code, which talks to debugpy's adapter in the Debug Adapter Protocol."""

    def __init__(self, adapter):
        self.adapter, self.requests, self.output, self.stops = adapter, 0, "", 0

    def send(self, command, **arguments):
        self.requests += 1
        body = json.dumps({"seq": self.requests, "type": "request", "command": command, "arguments": arguments})
        self.adapter.stdin.write(f"Content-Length: {len(body)}\r\n\r\n{body}".encode())
        self.adapter.stdin.flush()

    def wait_for(self, name):
        """Read messages until the event or reply `name`, and press Continue at each breakpoint on the way."""
        while True:
            length = int(self.adapter.stdout.readline().removeprefix(b"Content-Length:"))
            self.adapter.stdout.readline()
            message = json.loads(self.adapter.stdout.read(length))
            event = message.get("event")
            if event == "output" and message["body"].get("category") in ("stdout", "stderr"):
                self.output += message["body"]["output"]
            if event == "stopped":
                self.stops += 1
                self.send("continue", threadId=message["body"]["threadId"])
            if name in (event, message.get("command")):
                return


@pytest.mark.slow
@pytest.mark.parametrize("breakpoints", [[], [LINE_OF_THE_READ], [len(PROGRAM.splitlines())]])
def test_the_debugger_of_vs_code(breakpoints, program):
    pytest.importorskip("debugpy")
    command = [sys.executable, "-m", "debugpy.adapter"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as adapter:
        editor = Editor(adapter)
        editor.send("initialize", adapterID="tests")
        editor.wait_for("initialize")
        settings = {"python": [sys.executable], "console": "internalConsole", "env": {"PYTHONPATH": str(ROOT)}}
        editor.send("launch", program=str(program), **settings)
        editor.wait_for("initialized")
        editor.send("setBreakpoints", source={"path": str(program)}, breakpoints=[{"line": n} for n in breakpoints])
        editor.send("configurationDone")
        editor.wait_for("terminated")
        editor.send("disconnect")
    assert RIGHT_AND_FAST in editor.output
    assert "WARNING" not in editor.output
    assert bool(editor.stops) == bool(breakpoints)


def under_trace_function(tool, f):
    before = sys.gettrace()
    sys.settrace(tool)
    try:
        return f(mg.ones(())).item()
    finally:
        sys.settrace(before)


def test_a_coverage_tool_that_switches_lines_off_hides_no_read():
    def tool(frame, event, argument):
        frame.f_trace_lines = False

    state = {"gain": 2.0}
    f = mg.jit(lambda x: x * GAIN * state["gain"])
    assert under_trace_function(tool, f) == 2
    state["gain"] = 3.0
    assert [under_trace_function(tool, f) for _ in range(3)] == [3, 3, 3]
    assert python_runs(f) == 2


GAIN = 1.0


@pytest.mark.parametrize("frozen", [False, True])
def test_a_trace_is_not_replayed_if_a_tool_has_taken_over_one_of_its_frames(frozen):
    """A debugger takes over the callers of the frame in which it pauses."""

    def tool(frame, event, argument):
        if frame.f_code.co_name == "paused_here":
            frame.f_back.f_trace = lambda *event: None

    def paused_here():
        pass

    class Net(nn.Module):
        def forward(self, x):
            paused_here()
            return x * (2.0 if self.training else 3.0)

    net = Net()
    f = mg.jit(net, frozen=frozen)
    assert under_trace_function(tool, f) == 2
    net.eval()
    assert [f(mg.ones(())).item() for _ in range(3)] == [3, 3, 3]
    assert python_runs(f) == 2


@pytest.mark.parametrize("frozen", [False, True])
def test_a_newer_python_runs_each_call_eagerly_and_says_why(frozen, monkeypatch):
    monkeypatch.setattr(opcodes, "NEWEST_PYTHON", (3, 10))

    def train(wrap):
        mg.seed(0)
        model, opt, calls = nn.Linear(2, 2), optim.AdamConfig().init(), []

        def step(xs, lr):
            calls.append(None)
            state, _ = mg.scan(lambda h, x: (model(h + x).tanh(), None), xs[0], xs)
            opt.step(lr, model, state.sum().backward())

        step = wrap(step)
        for i in range(5):
            step(mg.ones((3, 2)), 0.1 * i)
        assert len(calls) == 5
        return model.weight

    with pytest.warns(RuntimeWarning, match="instructions of Python 3.1.* Upgrade minigrad, or use Python 3.10"):
        assert_close(train(mg.jit(frozen=frozen)), train(lambda step: step), 0)


LIBRARY = """\
import minigrad as mg
from minigrad import nn
{constant}
def undecorated(x):
    return x * {k}
@mg.jit
def jitted(x):
    return x * {k}
@mg.jit
def calls_undecorated(x):
    return undecorated(x)
@mg.grad
def slope(x):
    return x * {k}
@mg.jit
@mg.remat
def nested(x):
    return x * {k}
{added}
def gains_a_decorator(x):
    return x * {k}
{removed}
def loses_a_decorator(x):
    return x * {k}
class Net(nn.Module):
    def forward(self, x):
        return x * {k}
    @mg.jit
    def method(self, x):
        return x * {k}
"""


@pytest.mark.slow
@pytest.mark.parametrize("changes", ["only bodies", "a constant too", "decorators too"])
def test_autoreload_updates_every_decorated_function(changes, tmp_path):
    """IPython patches the functions in place if only their bodies have changed, and else runs the module again."""
    pytest.importorskip("IPython")
    versions = []
    for k in (1, 5, 7):
        is_swapped = changes == "decorators too" and k == 5
        added, removed = ("@mg.jit", "") if is_swapped else ("", "@mg.jit")
        constant = f"K = {k}" if changes == "a constant too" else ""
        versions.append(LIBRARY.format(k=k, constant=constant, added=added, removed=removed))
    session = f"""
        import os, pathlib, sys, time
        from IPython.core.interactiveshell import InteractiveShell

        def save(version):
            path = pathlib.Path({str(tmp_path)!r}, "library.py")
            path.write_text({versions!r}[version])
            os.utime(path, (time.time() + 10 * version,) * 2)

        def cell(text):
            shell.run_cell(text).raise_error()

        save(0)
        sys.path.insert(0, {str(tmp_path)!r})
        shell = InteractiveShell.instance()
        cell("%load_ext autoreload\\n%autoreload 2")
        cell("from library import *\\nnet, in_a_list = Net(), [jitted]")
        cell("outer, of_net = mg.jit(lambda x: jitted(x)), mg.jit(net)")
        names = "jitted calls_undecorated slope nested gains_a_decorator loses_a_decorator"
        names += " net.method outer of_net in_a_list[0]"
        for version in range(3):
            save(version)
            cell(f"print([f(mg.ones(())).item() for f in [{{names.replace(' ', ',')}}] * 2])")
    """
    said = python("-c", textwrap.dedent(session), IPYTHONDIR=tmp_path)
    assert said.stdout.splitlines() == [str([k] * 20) for k in (1.0, 5.0, 7.0)], said.stderr


@pytest.mark.slow
def test_a_step_that_prints_replays_in_jupyter(tmp_path, monkeypatch):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    cell = nbformat.v4.new_code_cell(PROGRAM.replace("    return x * gain", "    print('traced'); return x * gain"))
    nbclient.NotebookClient(nbformat.v4.new_notebook(cells=[cell]), kernel_name="python3").execute()
    assert "".join(output.text for output in cell.outputs) == "traced\n" * 2 + RIGHT_AND_FAST
