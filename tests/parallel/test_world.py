"""Real MPI ranks. They are started with MPICH's gforker and no network transport, so they stay on this machine."""

import importlib.util
import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig

import pytest

from tests.helpers import ROOT, python
from tests.parallel.ranks import CHECKS


def launch(ranks, *arguments, cwd=ROOT):
    launcher = shutil.which("mpiexec.gforker", path=sysconfig.get_path("scripts")) or shutil.which("mpiexec.gforker")
    if not (launcher and importlib.util.find_spec("mpi4py")):
        pytest.skip("needs mpi4py and mpich, which the dev extra installs")
    command = [launcher, "-n", str(ranks), sys.executable, "-W", "error", *map(str, arguments)]
    environment = {**os.environ, "UCX_TLS": "self,sm", "OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)}
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=cwd, env=environment, text=True, start_new_session=True, **pipes) as job:
        try:
            out, err = job.communicate(timeout=180)
        except subprocess.TimeoutExpired:
            os.killpg(job.pid, signal.SIGKILL)
            pytest.fail("The job hung.")
    return subprocess.CompletedProcess(command, job.returncode, out, err)


@pytest.fixture(scope="module", params=[2, 3])
def job(request, tmp_path_factory):
    """One launch serves all the checks, since starting ranks is what takes the time."""
    folder = tmp_path_factory.mktemp("ranks")
    return request.param, folder, launch(request.param, "-m", "tests.parallel.ranks", folder)


@pytest.mark.slow
@pytest.mark.parametrize("name", CHECKS)
def test_on_every_rank(job, name):
    ranks, folder, done = job
    assert len(list(folder.glob(f"{name}.*"))) == ranks, done.stderr


@pytest.mark.slow
def test_a_job_in_which_errors_were_caught_ends_well(job):
    assert job[2].returncode == 0, job[2].stderr


@pytest.mark.parametrize(
    ("mishap", "message"),
    [
        ("1 / 0", "ZeroDivisionError"),
        ("raise SystemExit(0)", "rank 1 has reached the end of its program"),
    ],
)
@pytest.mark.slow
def test_a_rank_that_fails_or_leaves_ends_the_job(mishap, message):
    script = f"from minigrad import parallel\nworld = parallel.World()\nif world.rank: {mishap}\nworld.mean(1.0)"
    done = launch(2, "-c", script)
    assert done.returncode != 0
    assert message in done.stderr


@pytest.mark.slow
def test_a_launcher_that_mpi_does_not_know_is_an_error():
    script = "import os; os.environ['SLURM_STEP_NUM_TASKS'] = '4'; from minigrad import parallel; parallel.World()"
    assert "4 processes were started, but MPI sees only this one" in launch(1, "-c", script).stderr


def test_mpi4py_is_imported_only_by_world_and_its_absence_says_what_to_install():
    script = """if True:
        import sys
        from minigrad import parallel
        assert not {"mpi4py", "concurrent.futures"} & sys.modules.keys()
        sys.modules["mpi4py"] = None
        try:
            parallel.World()
        except ImportError as error:
            print(error)
    """
    assert 'pip install ".[mpi]"' in python("-c", script).stdout


@pytest.mark.slow
def test_the_mpi_code_in_the_docs_learns(tmp_path):
    blocks = re.findall(r"```py\n(.*?)```", (ROOT / "docs/parallel.md").read_text(encoding="utf-8"), re.DOTALL)
    done = launch(2, "-c", "\n".join(blocks), cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert float(done.stdout.split()[-1]) < 1


@pytest.mark.slow
def test_the_example_learns_and_resumes(tmp_path):
    arguments = ["examples/distributed.py", "--epochs=3", f"--checkpoint={tmp_path}/run"]
    first, second = launch(2, *arguments), launch(1, *arguments, "--seed=1")
    assert (first.returncode, second.returncode) == (0, 0), first.stderr + second.stderr
    assert float(first.stdout.split()[-1].rstrip("%")) > 85
    assert "100%|" in first.stderr
    assert second.stdout == first.stdout
