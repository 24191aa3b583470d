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
    *("producers", "delivery", "bridge", "dataset", "prepare", "callbacks", "strategies", "cli"),
]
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
    upward = [
        (module, name)
        for module, names in OURS.items()
        for name in names
        if LAYERS.index(layer(name)) > LAYERS.index(layer(module))
    ]
    assert upward == []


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


def test_a_batch_goes_the_way_that_the_architecture_page_says(dataset, tmp_path):
    """Each hop's function is watched, in the producer and in the trainer, on one clock."""
    from models import linear

    page = (ROOT / "docs/architecture.md").read_text()
    hops = re.findall(r"(?m)^\| \d+ \| `([\w/]+\.py)` \| `([\w.<>]+)` \|", page)
    assert len(hops) == 10

    def watch(frame, event, result):
        code = frame.f_code
        hop = code.co_filename.rpartition("keras_sharedfeed/")[2], code.co_qualname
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
