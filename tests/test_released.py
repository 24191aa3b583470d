"""Programs written against 0.1.0 keep working, with the same batches and draws."""

import json

import pytest
import released

STORED = json.loads(released.STORED.read_text())
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    released.write_files(folder)
    return folder


@pytest.mark.usefixtures("without_pandas")
@pytest.mark.parametrize("case", STORED["runs"])
def test_batches_draws_and_states_are_those_of_the_release(files, case):
    make, expected = released.CASES[case], STORED["runs"][case]
    resumed = released.resume(make(files, 0), expected["state"])
    run = released.run(make(files, 1))
    assert released.resume(make(files, 1), json.loads(json.dumps(run["state"]))) == resumed
    run["state"] = {key: run["state"][key] for key in expected["state"]}  # it may have more
    assert {**run, "resumed": resumed} == expected


def test_every_released_call_still_means_the_same():
    current = released.signatures()
    for name, before in STORED["signatures"].items():
        by_position = [parameter for parameter in before if parameter[1] != "KEYWORD_ONLY"]
        added = [parameter for parameter in current[name] if parameter not in before]
        assert current[name][: len(by_position)] == by_position, name
        assert all(parameter in current[name] for parameter in before), name
        assert all(default is not None for _, _, default in added), name


def test_every_released_name_tag_and_flag_is_still_there(tmp_path, nvml):
    current = released.names(tmp_path)
    for kind, names in STORED["names"].items():
        assert set(names) <= set(current[kind]), kind
