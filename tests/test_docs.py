"""The code in the README and in docs/ runs, their links lead somewhere, and they name every setting."""

import glob
import re
import shlex
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
import vendors
from scenes import block, circle

import cbct_splat as cs

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
GEOMETRY = circle(48, shape=(26, 32), pixel_mm=4.5)


@pytest.fixture(scope="module")
def scans():
    phantoms = {"molar": "teeth", "block": block("pmma", "pmma", 45)}
    return {name: cs.simulate(phantom, 8, geometry=GEOMETRY).scan for name, phantom in phantoms.items()}


def blocks(page):
    """Installing is left to .ci/run."""
    found = re.findall(r"```(\w+)\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    return [(language, code) for language, code in found if "-m venv" not in code]


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_the_code_runs(page, scans, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, scan in scans.items():
        (folder := tmp_path / "scans" / name).mkdir(parents=True)
        vendors.nikon(folder, scan, 7.5)
    names = {"projections": scans["molar"].projections, "angles": np.arange(48) * 7.5}
    for language, code in blocks(page):
        if language == "python":
            exec(code, names)
            continue
        for line in code.replace("\\\n", " ").splitlines():
            program, *words = shlex.split(line, comments=True)
            assert program == "cbct-splat"
            command(*(each for word in words for each in (sorted(glob.glob(word)) if "*" in word else [word])))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / (path or page.name)
        assert target.exists(), path
        headings = re.findall(r"(?m)^#+ (.*)", target.read_text(encoding="utf-8")) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], anchor


def test_every_setting_is_described():
    text = (ROOT / "docs/settings.md").read_text(encoding="utf-8")
    assert not [field.name for field in fields(cs.Settings) if f"`{field.name}`" not in text]
