"""How the tests, the benchmarks and the operators are laid out."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
TESTS = {"tests", *(file.stem for file in ROOT.glob("tests/*.py"))}  # tests/ is on pytest's path


def imported(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]


@pytest.mark.parametrize(
    ("folder", "forbidden"),
    [("tests", {"bench"}), ("bench", TESTS), ("harness", {"bench", *TESTS})],
)
def test_tests_and_benchmarks_share_only_the_harness(folder, forbidden):
    for file in (ROOT / folder).rglob("*.py"):
        assert not forbidden.intersection(imported(file)), file


@pytest.mark.parametrize("name", sorted(f.parent.name for f in ROOT.glob("kernels/*/operator.py")))
def test_an_operators_name_leads_to_its_reference_test_and_benchmark(name):
    assert (ROOT / "kernels" / name / "reference.py").exists()
    assert (ROOT / "tests" / "kernels" / f"test_{name}.py").exists()
    assert f"def test_{name}(" in (ROOT / "bench" / "test_operators.py").read_text()
