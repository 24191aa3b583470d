"""The package's layers, and its public names."""

import ast

import pytest
from support import ROOT

import keras_sharedfeed as sf

PACKAGE = ROOT / "keras_sharedfeed"
LAYERS = [
    *("errors", "checks", "system", "batches", "plan", "measure", "queues", "sources"),
    *("producers", "delivery", "bridge", "dataset", "prepare", "callbacks", "strategies", "cli"),
]
STILL_TANGLED = {"system", "batches", "measure", "queues", "sources", "bridge"}
MODULES = [path for path in sorted(PACKAGE.rglob("*.py")) if path != PACKAGE / "__init__.py"]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def layer(path):
    return path.relative_to(PACKAGE).parts[0].removesuffix(".py")


def test_a_module_imports_only_from_the_layers_above_it():
    upward = [
        (layer(path), name[1])
        for path in MODULES
        for name in imports(path)
        if name[0] == "keras_sharedfeed" and LAYERS.index(name[1]) > LAYERS.index(layer(path))
    ]
    assert {importer for importer, _ in upward} <= STILL_TANGLED


def test_the_engine_imports_no_framework():
    engine = {"system", "batches", "plan", "measure", "producers", "delivery"}
    used = {name[0] for path in MODULES if layer(path) in engine for name in imports(path)}
    assert not used & {"keras", "tensorflow", "jax", "torch"}


@pytest.mark.parametrize("private", ["keras.src", "tensorflow.python"])
def test_private_api_stays_in_the_bridge(private):
    assert {layer(path) for path in MODULES if private in path.read_text()} <= {"bridge"}


def test_every_public_name_loads_and_is_documented():
    for name in sf.__all__:
        assert getattr(sf, name).__doc__
