"""The states of each release finish their pass, and its names and signatures are still there."""

import json

import pytest
import released

STORED = {path.stem: json.loads(path.read_text()) for path in released.STORED.glob("released_*")}
RUNS = {
    f"{name}: {case}": run for name in sorted(STORED) for case, run in STORED[name]["runs"].items()
}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    released.write_files(folder)
    return folder


@pytest.mark.usefixtures("without_pandas")
@pytest.mark.parametrize("case", RUNS)
def test_a_released_state_gives_the_samples_that_were_left(files, case):
    make = (released.CASES | released.SINCE_0_2)[case.partition(": ")[2].rpartition(", pass")[0]]
    with make(files, 0) as data:
        data.set_state(RUNS[case]["state"])
        assert released.digest(data) == RUNS[case]["rest"]


@pytest.mark.parametrize("release", sorted(STORED))
def test_every_released_call_still_means_the_same(release):
    current = released.signatures()
    for name, before in STORED[release]["signatures"].items():
        by_position = [parameter for parameter in before if parameter[1] != "KEYWORD_ONLY"]
        added = [parameter for parameter in current[name] if parameter not in before]
        assert current[name][: len(by_position)] == by_position, name
        assert all(parameter in current[name] for parameter in before), name
        assert all(default is not None for _, _, default in added), name


def test_every_released_name_tag_and_flag_is_still_there(tmp_path, nvml):
    current = released.names(tmp_path)
    for kind, names in (item for stored in STORED.values() for item in stored["names"].items()):
        assert set(names) <= set(current[kind]), kind
