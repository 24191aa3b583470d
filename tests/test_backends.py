"""Runs the tests that are marked for JAX or torch. A process can have only one backend.

To run them by hand: `TEST_BACKEND=jax pytest`.
"""

import re

import pytest
from support import PIPES, ROOT, environment, finish, python, require


@pytest.mark.parametrize(
    ("backend", "marks"),
    [("jax", "not quiet"), ("torch", ""), pytest.param("jax", "quiet", marks=pytest.mark.quiet)],
)
def test_the_tests_of_another_backend_pass(tmp_path, backend, marks):
    require(backend)
    marked = re.compile(r"(?m)^(@|pytestmark = ).*(all_backends|mark\.backends)")
    files = [
        path for path in sorted(ROOT.glob("tests/test_*.py")) if marked.search(path.read_text())
    ]
    options = ["--numprocesses=0", "-p", "no:cacheprovider", f"--basetemp={tmp_path}", "-q"]
    command, env = (
        ["-m", "pytest", "-m", marks, *options, *files],
        environment(TEST_BACKEND=backend, KERAS_BACKEND=backend),
    )
    out, _ = finish(python(command, cwd=ROOT, env=env, **PIPES), seconds=290)
    assert " passed" in out
