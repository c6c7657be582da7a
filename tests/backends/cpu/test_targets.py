"""The SIMD layer on processors other than this one."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from trinn.backends.cpu.staging import IS_X86

pytestmark = pytest.mark.skipif(not IS_X86, reason="the other tests already run on such a processor")


def without_extensions(program):
    environment = os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}
    command = [sys.executable, "-m", "tests.backends.cpu.foreign", program]
    root = Path(__file__).parents[3]
    outcome = subprocess.run(command, env=environment, cwd=root, capture_output=True, text=True, check=False)
    assert outcome.returncode == 0, outcome.stderr
    return outcome.stdout


def test_answers_are_right_on_a_generic_x86_64():
    assert without_extensions("answers") == "4 lanes\n"


def test_kernels_compile_to_neon_vectors():
    assert re.search(r"fmla\s+v\d+\.4s", without_extensions("neon"))
