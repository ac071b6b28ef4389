"""Rules for the source as a whole."""

import ast
import subprocess
import sys
from collections import Counter
from pathlib import Path

import quantkit

TREES = {
    path: ast.parse(path.read_bytes()) for path in Path(quantkit.__file__).parent.rglob("*.py")
}
POSIX_ONLY = {"fcntl", "resource", "termios", "pwd", "grp"}


def test_no_two_classes_share_a_name():
    classes = (n for tree in TREES.values() for n in ast.walk(tree) if isinstance(n, ast.ClassDef))
    counts = Counter(node.name for node in classes if not node.name.startswith("_"))
    assert counts["Model"] == 1
    assert [name for name, count in counts.items() if count > 1] == []


def test_nothing_is_known_by_its_id():
    names = ((path, n) for path, tree in TREES.items() for n in ast.walk(tree))
    assert [path for path, n in names if isinstance(n, ast.Name) and n.id == "id"] == []


def test_no_module_imports_a_posix_module_unguarded():
    def imported(statement):
        if isinstance(statement, ast.Import):
            return {alias.name for alias in statement.names}
        return {statement.module} if isinstance(statement, ast.ImportFrom) else set()

    found = [path for path, tree in TREES.items() for s in tree.body if imported(s) & POSIX_ONLY]
    assert found == []


def test_help_does_not_wait_for_numpy():
    script = "import sys, quantkit.cli; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
