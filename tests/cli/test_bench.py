import json
import sys
from pathlib import Path

import pytest
import torch

from pacx.bench import measure, report, rivals, run, studies
from pacx.bench.workloads import LAYOUTS, MODES, STUDY_NAMES, WORKLOADS, every_workload
from pacx.cli import main
from tests.recorded import DATA
from tests.watching import watch


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(measure, "_SAMPLE_SECONDS", 0)  # no test depends on a time
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def known_peaks(monkeypatch):
    """They take seconds to measure, which one test does."""
    monkeypatch.setattr(run, "machine_peaks", lambda *_: (1e11, 1e10))


def small(name):
    workload = every_workload()[name]
    size = (1, *[12] * workload.rank)
    few = {name: min(getattr(workload, name), 8) for name in ("channels", "guide_channels")}
    return workload._replace(size=size, ratio=min(workload.ratio, 3), **few)


def test_a_run_prints_tables_and_writes_json_and_a_chart(tmp_path, capsys):
    assert (
        main(["bench", "--workloads", "tiny", "--rivals", "plain", "unfold", "--repeats", "2"]) == 0
    )
    printed = capsys.readouterr().out
    stored = json.loads((tmp_path / "pacx-bench.json").read_text())
    assert stored["format_version"] == 2
    assert stored["machine"]["packages"]["torch"] == torch.__version__
    assert stored["workloads"][0]["results"].keys() == {"pacx", "plain", "unfold"}
    for result in stored["workloads"][0]["results"].values():
        by_layout = result["train"]["by_layout"]
        assert tuple(by_layout) == LAYOUTS
        assert result["train"]["median"] == min(by_layout.values())
    assert "the faster of its layouts" in printed
    assert (tmp_path / "pacx-bench.png").read_bytes().startswith(b"\x89PNG")
    assert main(["bench", "--show", "pacx-bench.json"]) == 0
    assert capsys.readouterr().out == printed


def test_a_target_beside_unfolding_is_judged_by_its_faster_form():
    stored = report.read(DATA / "bench-format-1.json")
    workload = stored["workloads"][0]
    speedup = report.over_faster_unfold(workload, "train")
    for least, is_missed in ((0.99 * speedup, False), (1.01 * speedup, True)):
        workload["work"]["train"]["least_speedup"] = least
        assert f"{' (miss)' * is_missed}; target {least:.3g}" in report.render(stored)
        assert ("(miss); target" in report.render(stored)) == is_missed


def test_a_stored_report_of_format_1_opens(capsys):
    assert main(["bench", "--show", str(DATA / "bench-format-1.json")]) == 0
    printed = capsys.readouterr().out
    for text in (
        "| bilateral",
        "kornia",
        "1.17",
        "Speed on two threads",
        "contiguous tensors only",
    ):
        assert text in printed


@pytest.mark.parametrize("text", ["{", "[]", '{"format_version": 99}'])
def test_another_file_is_refused(tmp_path, capsys, text):
    (tmp_path / "other.json").write_text(text)
    assert main(["bench", "--show", "other.json"]) == 1
    assert "other.json" in capsys.readouterr().err


def test_a_run_goes_on_after_a_rival_fails_and_keeps_its_report_if_pacx_does(
    known_peaks, monkeypatch, capsys
):
    def broken(_):
        raise KeyError("no compiler")

    monkeypatch.setattr(rivals.Contest, "_compiled", broken)
    monkeypatch.setitem(WORKLOADS, "attend", small("attend")._replace(size=(1, 2, 2)))
    arguments = ["--workloads", "tiny", "attend", "--rivals", "compiled", "plain", "--repeats", "2"]
    assert main(["bench", *arguments]) == 1
    assert "compiled failed: KeyError('no compiler')" in capsys.readouterr().err
    (tiny,) = report.read(Path("pacx-bench.json"))["workloads"]
    assert tiny["results"]["compiled"] == {"unavailable": "failed"}
    assert tiny["results"]["plain"]["train"]["median"] > 0
    assert [tiny["work"][mode]["target"] for mode in MODES] == [2.5, 2.0]


@pytest.mark.parametrize("name", ["attend", "convex", "upsample", "cost", "neighbours"])
def test_a_corner_is_checked_where_the_whole_is_too_large(name):
    workload = small(name)._replace(size=(2, 35, 36), guide_channels=4)
    workload = workload._replace(ratio=min(workload.ratio, 2))
    rivals.Contest(workload, rivals.Setting()).check_pacx(whole_bytes=0)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", every_workload())
def test_the_rivals_compute_what_they_are_said_to(name, layout):
    contest = rivals.Contest(small(name), rivals.Setting(), layout)
    contest.check_pacx()
    for rival in ("plain", "unfold"):
        contender = contest.rival(rival)
        assert contender.forward().shape == contender.grad_y.shape
    for rival in ("opencv", "kornia"):
        assert (contest.rival(rival) is not None) == (name == "bilateral")


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize("fits", [True, False])
def test_a_wrong_result_is_not_timed(monkeypatch, direction, fits):
    contest = rivals.Contest(small("tiny")._replace(size=(2, 40, 40)), rivals.Setting())
    if not fits:
        monkeypatch.setattr(contest, "_unfolded_bytes", lambda _: 1 << 60)
    contest.check_pacx()

    def plant_nan(call):
        if call.step == direction:
            next(iter(call.outputs.values())).to_numpy().flat[0] = float("nan")

    watch(monkeypatch, "numba_cpu", plant_nan)
    with pytest.raises(RuntimeError, match="pacx is wrong"):
        contest.check_pacx()


def test_a_rival_that_is_missing_or_too_large_is_shown_as_such(monkeypatch):
    contest = rivals.Contest(small("bilateral"), rivals.Setting())
    monkeypatch.setitem(sys.modules, "cv2", None)
    with pytest.raises(rivals.UnavailableError, match="not installed"):
        contest.rival("opencv")
    monkeypatch.setattr(contest, "_unfolded_bytes", lambda _: 1 << 60)
    with pytest.raises(rivals.UnavailableError, match="does not fit"):
        contest.rival("unfold")


def test_the_quick_studies_give_rows(known_peaks, monkeypatch):
    assert tuple(studies.STUDIES) == STUDY_NAMES
    monkeypatch.setitem(WORKLOADS, "refine", small("refine"))
    *_, found = run.run(["refine", "tiny"], [], STUDY_NAMES[:5], rivals.Setting(), 1, 2, print)
    assert len({row["question"] for row in found["studies"]}) == 10
    assert {row["case"].split()[0] for row in found["studies"]} == {"refine"}
    assert "| Time for ten times the pixels | at most 12 | refine forward " in report.render(found)
