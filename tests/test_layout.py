"""The package's layers, its public names, and the map of them in docs/architecture.md."""

import ast
import graphlib
import re
import sys

import numpy as np
import pytest
from support import ROOT, run_script

import keras_sharedfeed as sf

pytestmark = pytest.mark.quick

PACKAGE = ROOT / "keras_sharedfeed"
LAYERS = [
    *("errors", "checks", "system", "batches", "plan", "measure", "queues", "sources"),
    *("producers", "delivery", "bridge", "dataset", "callbacks", "io", "prepare", "distributed"),
    "cli",
]
# The core turns to the parts around it only here, inside the function that makes the choice.
CHOICES = {
    ("sources.columns", "io.images.masks"),
    ("sources.sequence", "io.tables.arrow_columns"),
    ("producers.pools", "distributed.dask.pool"),
    ("bridge.attach", "distributed.ranks.feed"),
    ("bridge.choose", "distributed.choose"),
}
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in sorted(PACKAGE.rglob("*.py"))
    if path != PACKAGE / "__init__.py"
}


def imports(module):
    """The modules that it imports anywhere: in functions and for type checkers too."""
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                yield name if name in MODULES else node.module


def layer(module):
    return module.split(".")[1]


OURS = {m: {name for name in imports(m) if name.startswith(sf.__name__)} for m in MODULES}


def test_a_module_imports_only_from_the_layers_above_it():
    upward = {
        (module.partition(".")[2], name.partition(".")[2])
        for module, names in OURS.items()
        for name in names
        if LAYERS.index(layer(name)) > LAYERS.index(layer(module))
    }
    assert upward == CHOICES


def test_a_plain_fit_loads_neither_the_readers_nor_the_distributed_parts(tmp_path):
    loaded = set(run_script(tmp_path, "plain_fit.py", forked=True).split())
    assert {"bridge", "callbacks"} <= loaded
    assert not loaded & {"io", "distributed", "prepare"}


def test_every_module_and_class_says_what_it_is():
    trees = {module: ast.parse(path.read_text()) for module, path in MODULES.items()}
    undocumented = [
        (module, getattr(node, "name", ""))
        for module, tree in trees.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Module | ast.ClassDef) and not ast.get_docstring(node)
    ]
    assert undocumented == []


def test_no_modules_import_each_other_in_a_circle():
    assert len(list(graphlib.TopologicalSorter(OURS).static_order())) == len(MODULES)


def test_the_engine_imports_a_framework_only_to_give_back_its_sparse_and_ragged_values():
    engine = {"system", "batches", "plan", "measure", "producers", "delivery"}
    frameworks = {"keras", "tensorflow", "jax", "torch"}
    using = {m for m in MODULES for name in imports(m) if name.split(".")[0] in frameworks}
    assert {m for m in using if layer(m) in engine} == {"keras_sharedfeed.batches.composite"}


@pytest.mark.parametrize("private", ["keras.src", "tensorflow.python"])
def test_private_modules_are_named_in_one_file(private):
    naming = [module for module, path in MODULES.items() if private in path.read_text()]
    assert naming == ["keras_sharedfeed.bridge.compat"]


def test_only_the_system_layer_depends_on_the_operating_system():
    modules = r"(?m)^ *(import|from) (ctypes|fcntl|resource|select)\b"
    calls = r"sys\.platform|os\.(name|fork|fsync|killpg|pread|pwrite|register_at_fork)\b|/proc/"
    using = {
        layer(m) for m, path in MODULES.items() if re.search(f"{modules}|{calls}", path.read_text())
    }
    assert using == {"system"}


def test_a_name_whose_extra_is_missing_says_how_to_install_it(tmp_path, hide):
    hide("pyarrow")
    assert 'pip install "keras-sharedfeed[tables]"' in run_script(tmp_path, "missing_extra.py")


def test_serving_and_sharding_leave_the_users_objects_as_they_were():
    import tensorflow as tf

    pipeline = tf.data.Dataset.range(4).batch(2)
    sf.SharedQueueDataset(pipeline).close()  # TensorFlow caches things in it when it is first asked
    before = set(vars(pipeline))
    sf.serve(pipeline)
    sf.shard(pipeline, index=0, count=1)
    assert set(vars(pipeline)) == before


def steps_under(heading):
    """The files and functions in that table of the architecture page."""
    section = (ROOT / "docs/architecture.md").read_text().split(f"## {heading}\n")[1]
    return re.findall(
        r"(?m)^\| \d+ \| `([\w/]+\.py)` \| `([\w.<>]+)` \|", section.split("\n## ")[0]
    )


def test_a_fit_goes_the_way_that_the_architecture_page_says(dataset):
    from models import linear

    steps, called = steps_under("One `fit`"), []
    assert len(steps) == 8
    model, data = linear(run_eagerly=True), dataset((np.ones((2, 4), "f"), np.ones(2, "f")), 2)
    sys.setprofile(lambda frame, event, _: event == "call" and called.append(frame.f_code))
    try:
        model.fit(data, verbose=0)
    finally:
        sys.setprofile(None)
    rest = ((one.co_filename.rpartition("keras_sharedfeed/")[2], one.co_qualname) for one in called)
    assert [step for step in steps if step in rest] == steps


def test_a_batch_goes_the_way_that_the_architecture_page_says(dataset, tmp_path):
    """Each hop's function is watched, in the producer and in the trainer, on one clock."""
    from models import linear

    hops = steps_under("One batch")
    assert len(hops) == 11

    def watch(frame, event, result):
        hop = frame.f_code.co_filename.rpartition("keras_sharedfeed/")[2], frame.f_code.co_qualname
        if event == "return" and hop in hops:
            with open(tmp_path / "hops", "a") as log:
                print(*hop, file=log)

    def transform(sample):
        sys.setprofile(watch)
        return sample

    data = dataset((np.ones((2, 4), "f"), np.ones(2, "f")), 2, transform=transform, workers=1)
    sys.setprofile(watch)
    try:
        linear(run_eagerly=True).evaluate(data, verbose=0)
    finally:
        sys.setprofile(None)
    returned = [tuple(line.split()) for line in (tmp_path / "hops").read_text().splitlines()]
    rest = iter(returned)
    assert all(hop in rest for hop in hops), returned
