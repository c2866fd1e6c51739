"""What `make demo` and `make test` would install, on machines whose programs are stand-ins."""

import pathlib
import re
import shutil
import subprocess
import sys
import tomllib

import pytest

from jdelta import nvidia
from tests import nvidia_smi

ROOT = pathlib.Path(__file__).parent.parent


class Machine:
    """Has only the programs that a test gives it, and at first Python 3.11 as `python3`."""

    def __init__(self, home):
        self.home = home
        self.bin = home / "bin"
        self.venv = home / "venv"
        self.add_python("bin/python3", 11)
        (self.bin / "date").symlink_to(shutil.which("date"))

    def add_python(self, path, minor, lacks="nothing"):
        """This interpreter, which claims another version to `-c`, and may lack a module."""
        pretend = (
            "import ctypes, ensurepip, ssl, sys, venv; "
            f"sys.version_info = 3, {minor}; sys.modules['{lacks}'] = None"
        )
        nvidia_smi.script(
            self.home / path,
            f'[ "$1" = -c ] && exec {sys.executable} -S -c "{pretend}; $2"\n'
            f'exec {sys.executable} -S "$@"',
        )

    def plan(self, *arguments):
        """Returns the Pythons that would make an environment, and what pip would install."""
        command = [shutil.which("make"), "--dry-run", f"VENV={self.venv}", *arguments]
        env = {"PATH": str(self.bin), "HOME": str(self.home)}
        result = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        self.said = result.stderr
        return (
            re.findall(r"^(\S+) -m venv", result.stdout, re.M),
            re.findall(r"--editable '?([^'\s]+)", result.stdout),
        )


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


@pytest.mark.parametrize(
    ("driver", "capabilities", "target", "said"),
    [
        ("580.65.06", ["9.0"], ".[cuda13]", ""),
        ("1000.1", ["12.0", "7.5"], ".[cuda13]", ""),
        ("575.57.08", ["9.0"], ".[cuda12]", ""),
        ("525.60.13", ["5.2"], ".[cuda12]", ""),
        ("580.65.06", ["9.0", "7.0"], ".[cuda12]", ""),
        ("580.65.06", ["[N/A]"], ".[cuda12]", ""),
        ("470.256.02", [None], ".", "version 525 or later, and this machine has 470.256"),
        ("535.54", ["5.0"], ".", "capability 5.2 or later, and this machine has 5.0"),
        ("580.65.06", [], ".", "nvidia-smi lists none"),
    ],
)
def test_the_demo_installs_the_cuda_that_the_machine_supports(
    machine, driver, capabilities, target, said
):
    nvidia_smi.install(machine.bin, capabilities, driver)
    assert machine.plan("demo", "PYTHON=python3") == (["python3"], [target])
    assert said in machine.said
    assert bool(said) == bool(machine.said)


def test_every_choice_is_an_extra():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for extra in nvidia.EXTRAS:
        assert project["optional-dependencies"][extra] == [f"jax[{extra}]"]


def test_with_no_gpu_the_default_python_is_used_unless_it_is_too_old(machine):
    machine.add_python("bin/python3.12", 12)
    assert machine.plan() == (["python3"], ["."])
    assert machine.said == ""
    machine.add_python("bin/python3", 10)
    assert machine.plan("test") == (["python3.12"], [".", ".[test,lint]"])


def test_a_gpu_gets_a_python_that_works_and_runs_the_kernels(machine):
    nvidia_smi.install(machine.bin)
    nvidia_smi.script(machine.bin / "python3.12", "echo 'pyenv: command not found' >&2; exit 127")
    machine.add_python("bin/python3.13", 13, lacks="ensurepip")
    machine.add_python(".pyenv/versions/3.19.0/bin/python3", 19)
    assert machine.plan("demo") == (["python3"], [".[cuda13]"])
    unselected = machine.home / ".pyenv/versions/3.12.1/bin/python3"
    machine.add_python(unselected, 12)
    assert machine.plan("test") == ([str(unselected)], [".", ".[test,lint]"])
    assert machine.plan("demo", "PYTHON=python3") == (["python3"], [".[cuda13]"])
    assert machine.said == ""


def test_an_environment_from_the_tests_gets_cuda_once_and_keeps_it(machine):
    nvidia_smi.install(machine.bin, driver="550.54.15")
    for name in ("bin/pip", ".installed", ".extras"):
        nvidia_smi.script(machine.venv / name, "")
    assert machine.plan("demo") == ([], [".[cuda12]"])
    assert machine.plan("demo", "CUDA_EXTRA=") == ([], [])
    (machine.venv / ".cuda12").touch()
    nvidia_smi.install(machine.bin, driver="580.65.06")
    assert machine.plan("demo") == ([], [])


def test_an_extra_that_does_not_exist_is_refused(machine):
    with pytest.raises(AssertionError, match="CUDA_EXTRA is cuda12, cuda13 or empty"):
        machine.plan("demo", "CUDA_EXTRA=cuda11")
