import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SAYS = {
    "1": "splat: 4",
    "2": "(44, 48, 48)",
    "3": "shift of 2.",
    "4": "project_adjoint",
    "5": "100 keV",
    "6": "[ 6. -3.  2.]",
}


@pytest.mark.parametrize("script", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.stem)
def test_the_examples_run(script, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", [script.name])
    runpy.run_path(str(script))
    printed = capsys.readouterr().out
    assert SAYS[script.name[0]] in printed and "FAILED" not in printed and "nan" not in printed
