"""Importing a user's file again and again, as each pass of --row-fn does."""

import gc
import sys
import weakref
from pathlib import Path

from plainrlhf._user_code import Importer


def test_an_unloaded_file_is_freed_and_other_imports_of_it_go_on_working():
    Path("own").mkdir()
    Path("own/neighbour.py").write_text("calls = []")
    Path("own/mine.py").write_text(
        "def count():\n    import neighbour\n    neighbour.calls.append(1)\n    return len(neighbour.calls)"
    )
    first = Importer()
    first.function("own/mine.py:count", "first")
    lasting = Importer().function("own/mine.py:count", "lasting")
    assert lasting() == 1
    first.unload()

    functions = []
    for _ in range(3):
        importer = Importer()
        functions.append(weakref.ref(importer.function("own/mine.py:count", "a pass")))
        assert functions[-1]()() == 1
        importer.unload()
    gc.collect()
    assert [function() for function in functions] == [None] * 3
    assert sys.path.count(str(Path("own").resolve())) == 1
    assert lasting() == 2
