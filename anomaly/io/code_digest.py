"""Digests of source code, which invalidate cached results when the code changes."""

import ast
import hashlib
import importlib.util
import sys
import sysconfig
import uuid
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

VERSION = "0.3.0.dev0"
_PACKAGE_DIRECTORY = Path(__file__).parents[1]
# A new release of one of these may change cached results.
_LIBRARIES = ("astropy", "ducc0", "healpy", "numba", "numpy", "pillow", "scipy", "sep", "torch")
_INSTALL_DIRECTORIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


@cache
def compute_package_digest() -> str:
    """Return a digest of this package's source and of its numerical libraries' versions."""
    hasher = hashlib.sha256(repr([_get_library_version(name) for name in _LIBRARIES]).encode())
    for path in sorted([*_PACKAGE_DIRECTORY.rglob("*.py"), *_PACKAGE_DIRECTORY.rglob("*.txt")]):
        hasher.update(path.read_bytes())
    return hasher.hexdigest()


@cache  # keyed by the object, so that the digest matches the code that was imported
def compute_plugin_digest(target: object) -> str:
    """Return a digest of the source of `target`, its base classes and all that they import.

    It is empty for this package's classes, which `compute_package_digest` covers.
    """
    sources_by_module: dict[str, bytes] = {}
    for definition in getattr(target, "__mro__", [target]):
        name = getattr(definition, "__module__", "")
        if name == "__main__":  # a notebook cell has no source file
            return uuid.uuid4().hex
        is_user_defined = definition is target and not name.startswith(("torch.", "lightning."))
        _collect_sources(name, name.partition(".")[0] if is_user_defined else "", sources_by_module)
    sources = sorted(item for item in sources_by_module.items() if item[1])
    return hashlib.sha256(repr(sources).encode()).hexdigest() if sources else ""


def _collect_sources(name: str, user_package: str, sources_by_module: dict[str, bytes]) -> None:
    """Add module `name` and its imports. For an installed library, add only its version."""
    package = name.partition(".")[0]
    if name in sources_by_module or package in ("", "anomaly", *sys.stdlib_module_names):
        return
    if package != user_package and str(_find_source_file(package)).startswith(_INSTALL_DIRECTORIES):
        sources_by_module[package] = (
            b"" if package in (*_LIBRARIES, "lightning") else _get_library_version(package).encode()
        )
    elif path := _find_source_file(name):
        sources_by_module[name] = path.read_bytes()
        parent = name if path.name == "__init__.py" else name.rpartition(".")[0]
        for imported in (
            _list_imports(sources_by_module[name], parent) if path.suffix == ".py" else ()
        ):
            _collect_sources(imported, user_package, sources_by_module)


def _list_imports(source: bytes, parent: str) -> Iterator[str]:
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), parent)
            yield from (module, *(f"{module}.{alias.name}" for alias in node.names))


def _find_source_file(name: str) -> Path | None:
    with suppress(ImportError, ValueError):
        if (spec := importlib.util.find_spec(name)) and spec.has_location and spec.origin:
            return Path(spec.origin)
    return None


def _get_library_version(library: str) -> str:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(library)
    return str(getattr(sys.modules.get(library), "__version__", ""))
