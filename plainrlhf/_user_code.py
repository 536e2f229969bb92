"""Imports a user's file so that its own imports find its neighbours, which are the other modules in its folder.

Each folder becomes a package with a private name, and the modules in it get an `import` that looks there first. So a
neighbour may be called `common`, as the scripts' own helper is, and two folders may have neighbours of the same name.
"""

import builtins
import functools
import importlib.machinery
import importlib.util
import itertools
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from plainrlhf._checksum import checksum
from plainrlhf.console import UserError

_folders: dict[str, Path] = {}  # each private package's folder, by the package's name
_package_numbers = itertools.count()


class Importer:
    """Executes each file once, however many functions come from it."""

    def __init__(self) -> None:
        self._packages: dict[Path, str] = {}  # each folder's package name

    def function(self, located: str, label: str) -> Callable[..., Any]:
        """The function or class at `located`, which is FILE.py:NAME. `label` is the flag as the user wrote it."""
        file, _, name = located.rpartition(":")
        path = Path(file).resolve()
        if not path.is_file() or path.suffix != ".py":
            raise UserError(f"{label}: write FILE.py:NAME, with a file that exists.")
        found = getattr(self._module(path), name, None)
        if not callable(found):
            raise UserError(f"{label}: {path.name} has no function or class {name!r}.")
        return found

    def _module(self, path: Path) -> types.ModuleType:
        if path.parent not in self._packages:
            self._packages[path.parent] = _new_package(path.parent)
        name = self._packages[path.parent] + "." + path.stem.replace(".", "-")  # a dot would start a submodule
        if name not in sys.modules:
            loader = _Loader(name, str(path))
            spec = importlib.util.spec_from_file_location(name, path, loader=loader)
            assert spec
            sys.modules[name] = importlib.util.module_from_spec(spec)
            loader.exec_module(sys.modules[name])
        return sys.modules[name]

    def fingerprints(self) -> dict[str, str]:
        """The checksum of each of the user's files that has been imported so far, neighbours included."""
        own = [module for name, module in sys.modules.copy().items() if _package_of(name) in self._packages.values()]
        files = [str(getattr(module, "__file__", None)) for module in own]
        return {file: str(checksum(Path(file))) for file in files if file.endswith(".py")}

    def unload(self) -> None:
        """Forget the imported modules, so that they can be freed. Their functions must not be called after this."""
        for name in list(sys.modules):
            if _package_of(name) in self._packages.values():
                del sys.modules[name]
        for package in self._packages.values():
            del _folders[package]
        self._packages.clear()


def _package_of(module: str) -> str:
    return module.partition(".")[0]


def _new_package(folder: Path) -> str:
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())
    name = f"_user_code_{next(_package_numbers)}"
    _folders[name] = folder
    sys.modules[name] = types.ModuleType(name)
    sys.modules[name].__path__ = [str(folder)]
    if str(folder) not in sys.path:  # `importlib.import_module` does not use our `import`, and searches sys.path
        sys.path.append(str(folder))
    return name


def _is_neighbour(name: str, folder: Path) -> bool:
    """True if `import name` should load a module from `folder` into the private package.

    False if the script has already imported that very file, since there would then be two copies of the module.
    """
    loaded_from = getattr(sys.modules.get(name), "__file__", None)
    if loaded_from in (str(folder / f"{name}.py"), str(folder / name / "__init__.py")):
        return False
    return (folder / f"{name}.py").is_file() or any((folder / name).glob("*.py"))


def _import(
    package: str,
    name: str,
    globals: Mapping[str, object] | None = None,
    locals: Mapping[str, object] | None = None,
    fromlist: Sequence[str] = (),
    level: int = 0,
) -> types.ModuleType:
    """Stands in for Python's `__import__` in the modules of `package`, and looks among their neighbours first."""
    if level or not _is_neighbour(_package_of(name), _folders[package]):
        return builtins.__import__(name, globals, locals, fromlist, level)
    module = builtins.__import__(f"{package}.{name}", globals, locals, fromlist)
    if fromlist:
        return module
    return sys.modules[f"{package}.{_package_of(name)}"]  # `import a.b` binds a


class _Loader(importlib.machinery.SourceFileLoader):
    """Loads a user's module, with `_import` as its `__import__`."""

    def get_code(self, fullname: str) -> types.CodeType:
        """Always compile the source. __pycache__ misses an edit within the same second that keeps the file's size."""
        return self.source_to_code(self.get_data(self.path), self.path)

    def exec_module(self, module: types.ModuleType) -> None:
        own_import = functools.partial(_import, _package_of(self.name))
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": own_import}
        super().exec_module(module)


class _Finder:
    """Makes Python load every module of a private package with `_Loader`, so that neighbours find theirs too."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: types.ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if _package_of(name) not in _folders:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        if spec and isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path)
        return spec
