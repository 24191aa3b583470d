"""The manual's programs run as pasted, its reference is current, and its links lead somewhere."""

import re
import runpy

import pytest
from support import ROOT, scalars

import keras_sharedfeed as sf

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def blocks(text):
    return re.findall(r"(?ms)^```python\n(.*?)^```$", text)


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def anchor(heading):
    return re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-")


# A whole program imports the package. Each is known by its page and its heading.
PROGRAMS = {
    f"{page.stem}#{anchor(section.splitlines()[0])}": block
    for page in PAGES
    if page.stem not in ("README", "tutorial")
    for section in re.split(r"(?m)^##? (?=[A-Z].*\n\n)", read(page))
    for block in blocks(section)
    if "import keras_sharedfeed" in block
}
pytestmark = pytest.mark.filterwarnings("error::keras_sharedfeed.FeedWarning")


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs blocks as one script in an empty folder, and gives its variables."""
    found = {}

    def run(blocks):
        (script := tmp_path / "script.py").write_text("\n".join(blocks), encoding="utf-8")
        found.update(runpy.run_path(str(script), run_name="__main__"))
        return found

    monkeypatch.chdir(tmp_path)
    yield run
    for value in found.values():
        if isinstance(value, sf.SharedQueueDataset):
            value.close()


def test_the_readme(run, tmp_path):
    assert run(blocks(read("README.md")))["model"].history.history["accuracy"][-1] > 0.9
    assert "idle/input_wait_fraction" in scalars(tmp_path / "logs/feed/train")


@pytest.mark.slow
def test_the_tutorial(run, tmp_path):
    found = run(blocks(read("docs/tutorial.md")))
    assert found["wrapped"]["loss"] == pytest.approx(found["cached"]["loss"], abs=1e-6)
    assert min(found[name]["accuracy"][-1] for name in ("plain", "cached")) > 0.9
    assert found["photos"].stats().cache_hit_fraction >= 0.85
    assert {run.name for run in (tmp_path / "logs/feed").iterdir()} == {
        "train",
        "wrapped",
        "cached",
    }
    assert b"Image.open(path)" in scalars(tmp_path / "logs/feed/train")["diagnosis"][-1][1]


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(PROGRAMS))
def test_each_whole_program_learns(run, name):
    model = (found := run([PROGRAMS[name]]))["model"]
    if name == "tensorboard#your-own-loop":
        assert model.evaluate(found["x"], found["y"], verbose=0) < 1e-3
    else:
        first, *_, last = model.history.history["loss"]
        assert last < first


def test_no_whole_program_is_left_untested():
    pages = [page for page in PAGES if page.stem not in ("README", "tutorial")]
    assert len(PROGRAMS) == sum(read(page).count("\nimport keras_sharedfeed") for page in pages) > 0


def test_the_readme_leads_to_every_page():
    linked = set(re.findall(r"\]\(docs/(\w+\.md)", read("README.md")))
    assert linked == {page.name for page in ROOT.glob("docs/*.md")}


def test_the_reference_has_every_public_name_and_is_current():
    made = runpy.run_path(str(ROOT / "docs/make_reference.py"))["page"]()
    assert sorted(re.findall(r"(?m)^### sf\.(\w+)$", made)) == sf.__all__
    assert read("docs/reference.md") == made, "Run python docs/make_reference.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for path, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", read(page)):
        assert (target := page.parent / (path or page.name)).exists()
        if heading:
            assert heading in map(anchor, re.findall(r"(?m)^#+ (.*)", read(target))), path
