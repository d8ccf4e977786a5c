"""Imports run one way, no file name is used twice, and the wheel lists every package."""

import ast
import re
from collections import Counter

import pytest

from checkout import ROOT

SOURCES = [path.relative_to(ROOT) for folder in ("backends", "nodes") for path in (ROOT / folder).rglob("*.py")]
# The folders of `backends` that each may import. All may import the files at its top.
MAY_IMPORT = {
    "kernels": set(),
    "dense": {"kernels"},
    "sparse": {"kernels", "dense"},
    "sliding_tile": {"kernels", "dense", "sparse"},
    "adaptive": {"kernels", "dense", "sparse"},
    "patching": {"dense", "sparse"},
}


def imports_of(source):
    """Each relative import, as a path from the root. Those inside functions count too."""
    for node in ast.walk(ast.parse((ROOT / source).read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.level:
            module = (*source.parts[: -node.level], *filter(None, (node.module or "").split(".")))
            yield from ((*module, alias.name) for alias in node.names)


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_imports_run_one_way(folder):
    sources = [source for source in SOURCES if source.parts[:2] == ("backends", folder)]
    imported = {target[:2] for source in sources for target in imports_of(source)}
    assert {top for top, _ in imported} <= {"backends"}
    assert {name for _, name in imported} & MAY_IMPORT.keys() <= MAY_IMPORT[folder] | {folder}


def test_the_files_that_all_folders_share_import_no_folder():
    below = [source for source in SOURCES if source.parts[0] == "backends" and source.parts[1] in MAY_IMPORT]
    shared = {target[1] for source in below for target in imports_of(source)} - MAY_IMPORT.keys()
    assert "contract" in shared
    for name in shared:
        targets = imports_of((ROOT / "backends" / f"{name}.py").relative_to(ROOT))
        assert {target[1] for target in targets} <= shared, name


def test_every_folder_of_backends_has_a_rule():
    folders = {source.parts[1] for source in SOURCES if source.parts[0] == "backends" and len(source.parts) > 2}
    assert folders <= MAY_IMPORT.keys()


def test_no_file_name_is_used_twice():
    names = Counter(source.name for source in SOURCES if source.name != "__init__.py")
    assert [name for name, count in names.items() if count > 1] == []


def test_the_wheel_lists_every_package():
    listed = re.findall(r'"attention_backends\.([\w.]+)",', (ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    assert set(listed) == {".".join(source.parent.parts) for source in SOURCES}
