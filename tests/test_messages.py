"""A warning is printed once and stays with the result. A notice can be silenced."""

import html
import logging

import pytest
import vendors
from click.testing import CliRunner

import cbct_splat as cs
from cbct_splat.cli import main
from cbct_splat.cli.batch import _task, batch
from cbct_splat.messages import collected, notice, warn
from cbct_splat.runtime import job

QUICK = "--preset", "fast"


def stderr(*arguments):
    outcome = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert outcome.exit_code == 0 and "Warning" not in outcome.stdout, outcome.output
    return outcome.stderr.splitlines()


def warnings_in(lines):
    return [line for line in lines if line.startswith("Warning: ")]


@pytest.fixture(scope="module")
def doubtful(tmp_path_factory, simulated):
    """A scan whose filter cannot be understood."""
    scan, folder = simulated("teeth", 16).scan, tmp_path_factory.mktemp("molar")
    vendors.waygate(folder, scan, 360 / len(scan.geometry))
    (path,) = folder.glob("*.pca")
    path.write_text(path.read_text().replace("0.5 mm Al", "<i>Unknown"))
    return folder


@pytest.fixture
def talkative(monkeypatch):
    """Every job gives a notice, and a warning that differs from those of the jobs before it."""
    prepare, numbers = job.prepare, iter(range(100))

    def talking(*given, **named):
        notice("A notice")
        warn(f"doubt {next(numbers)}")
        return prepare(*given, **named)

    monkeypatch.setattr(job, "prepare", talking)


def test_a_warning_is_one_line_given_once(caplog):
    with collected(["Warning: earlier"]) as lines:
        for text in ("a cause:\n  a cure", "a cause: a cure", "earlier"):
            warn(text)
        with collected(muted=True) as aside:
            warn("aside")
    assert (lines, aside) == (["Warning: earlier", "Warning: a cause: a cure"], ["Warning: aside"])
    assert caplog.record_tuples == [("cbct_splat", logging.WARNING, "Warning: a cause: a cure")]


def test_a_good_scan_gives_none(tmp_path, simulated):
    cs.write_scan(tmp_path / "scan.npz", simulated("teeth", 24))
    assert stderr("reconstruct", tmp_path / "scan.npz", "-o", tmp_path / "out", "-q", *QUICK) == []
    assert cs.load(tmp_path / "out").info["warnings"] == []


@pytest.mark.parametrize("quiet", [[], ["-q"]])
def test_each_is_printed_once_and_heads_the_report(tmp_path, doubtful, talkative, quiet):
    lines = stderr("reconstruct", doubtful, "-o", tmp_path, *QUICK, *quiet)
    warnings, page = warnings_in(lines), (tmp_path / "report.html").read_text()
    assert warnings == cs.load(tmp_path).info["warnings"] and "Unknown" in warnings[0]
    assert "Warning: doubt 0" in warnings and "Warning: doubt 1" not in warnings
    assert lines == warnings if quiet else "A notice" in lines
    assert all(0 < page.find(html.escape(line)) < page.find('id="planes"') for line in warnings)


def test_baselines_add_none(tmp_path, doubtful, talkative):
    warnings = warnings_in(stderr("compare", doubtful, "-o", tmp_path, *QUICK))
    assert [line for line in warnings if "doubt" in line] == ["Warning: doubt 0"]
    assert len(set(warnings)) == len(warnings) > 1
    warnings = warnings_in(stderr("demo", "-o", tmp_path, "--size", 16))
    assert warnings == cs.load(tmp_path).info["warnings"] and "Warning: doubt 4" in warnings


def test_batch_shows_those_of_its_workers_and_of_what_it_skips(tmp_path, doubtful, capfd):
    for _ in range(2):
        lines = stderr("batch", doubtful, "-o", tmp_path, "--method", "fdk", "--no-report", "-q")
        warnings = cs.load(tmp_path / doubtful.name).info["warnings"]
        assert warnings and lines == [f"{line} [{doubtful.name}]" for line in warnings]
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("quiet", [[], ["-q"]])
def test_a_worker_gives_notices_unless_it_is_quiet(tmp_path, doubtful, talkative, capsys, quiet):
    options = batch.make_context("batch", ["scan", "-o", "out", "--method", "fdk", "--no-report"]).params
    del options["scans"], options["output"]
    outcome = _task(doubtful, tmp_path, options | {"quiet": bool(quiet)})
    printed = capsys.readouterr().err
    assert "Warning: doubt 0" in outcome.warnings and "Warning" not in printed
    assert ("A notice" in printed) != bool(quiet)
