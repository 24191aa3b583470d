"""`when_imported` calls its function once, and is safe beside threads that import."""

import pytest
from support import run_script

pytestmark = pytest.mark.quick

START = """
import importlib.util, sys
from keras_sharedfeed.system.imports import when_imported
"""


def test_each_function_runs_once_after_the_import_and_not_after_a_mere_search(tmp_path):
    script = """
for number in (1, 2):
    when_imported("colorsys", lambda module, n=number: print(n, module.ONE_THIRD > 0))
print(importlib.util.find_spec("colorsys").loader.is_package("colorsys"))
import colorsys
print(type(colorsys.__loader__).__name__, type(colorsys.__spec__.loader).__name__)
importlib.reload(colorsys)
when_imported("colorsys", lambda module: print("at once"))
"""
    expected = "False\n1 True\n2 True\nSourceFileLoader SourceFileLoader\nat once\n"
    assert run_script(tmp_path, START + script) == expected


def test_the_search_imports_nothing_under_the_import_lock(tmp_path):
    script = """
when_imported("colorsys", id)
before = set(sys.modules)
import colorsys
print(*set(sys.modules) - before)
"""
    assert run_script(tmp_path, START + script) == "colorsys\n"
