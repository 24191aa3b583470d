"""`sharedfeed profile` diagnoses a script that knows nothing of us."""

import json
import os

import pytest
from support import PIPES, environment, finish, python, write_script

from keras_sharedfeed.cli import main

SCRIPT = "callbacks/unchanged.py"


@pytest.fixture
def profile(tmp_path):
    def run(script, *options, arguments=(), status=0, forked=True):
        write_script(tmp_path, "import sys, keras_sharedfeed.cli as cli; sys.exit(cli.main())", "c")
        command = ["c", "profile", *options, write_script(tmp_path, script), *arguments]
        process = python(command, forked, cwd=tmp_path, env=environment(), **PIPES)
        return finish(process, status)

    return run


def written(folder):
    return sorted({*os.listdir(folder)} - {"c", "script.py"})


def test_a_script_runs_as_it_does_alone_and_gets_its_diagnosis(profile, tmp_path):
    printed, _ = profile(SCRIPT, arguments=["--steps", "a b"], status=3)
    assert "given --steps a b\n" in printed and "logged loss\n" in printed
    assert "fit 1: Input-bound in the generator" in printed and "script.py:13" in printed
    assert written(tmp_path) == ["each.keras", "exit.keras", "last.weights.h5"]


@pytest.mark.parametrize("steps", [15, 20, 99])
def test_with_steps_no_model_is_saved(profile, tmp_path, steps):
    printed, _ = profile(SCRIPT, "--steps", steps, "--json", "found.json")
    assert ("logged" in printed) == (steps == 99) and written(tmp_path) == ["found.json"]
    (found,) = json.loads((tmp_path / "found.json").read_text())
    assert found["hot_spots"][0]["where"] == "script.py:13" and found["input_wait"] > 0.5


def test_a_script_without_fit_is_told_so_and_keras_is_not_imported_for_it(profile):
    script = "import sys; print('keras' in sys.modules, __name__)"
    printed, errors = profile(script, status=1, forked=False)
    assert printed == "False __main__\n" and "trained no model" in errors


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.py"], "there is no script missing.py"),
        (["--steps", "0", __file__], "1 or more"),
        (["--json", "missing/found.json", __file__], "a folder that can be written to"),
        (["--json", __file__, __file__], "is a script"),
    ],
)
def test_bad_arguments_are_refused_before_the_script_runs(capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        main(["profile", *arguments])
    assert message in capsys.readouterr().err
