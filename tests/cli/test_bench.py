import json
import sys

import pytest
import torch

from pacx.bench import rivals, studies
from pacx.bench.workloads import STUDY_NAMES, WORKLOADS
from pacx.cli import main
from tests.recorded import DATA
from tests.watching import watch


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def small(name):
    workload = WORKLOADS[name]
    size = (1, *[12] * workload.rank)
    return workload._replace(size=size, channels=min(workload.channels, 5))


def test_a_run_prints_tables_and_writes_json_and_a_chart(tmp_path, capsys):
    assert (
        main(["bench", "--workloads", "tiny", "--rivals", "plain", "unfold", "--repeats", "2"]) == 0
    )
    printed = capsys.readouterr().out
    report = json.loads((tmp_path / "pacx-bench.json").read_text())
    assert report["format_version"] == 1
    assert report["machine"]["packages"]["torch"] == torch.__version__
    assert report["workloads"][0]["results"].keys() == {"pacx", "plain", "unfold"}
    assert (tmp_path / "pacx-bench.png").read_bytes().startswith(b"\x89PNG")
    assert main(["bench", "--show", "pacx-bench.json"]) == 0
    assert capsys.readouterr().out == printed


def test_a_stored_report_of_format_1_opens(capsys):
    assert main(["bench", "--show", str(DATA / "bench-format-1.json")]) == 0
    printed = capsys.readouterr().out
    for text in ("| bilateral", "kornia", "1.17", "Speed on two threads"):
        assert text in printed


@pytest.mark.parametrize("text", ["{", "[]", '{"format_version": 99}'])
def test_another_file_is_refused(tmp_path, capsys, text):
    (tmp_path / "other.json").write_text(text)
    assert main(["bench", "--show", "other.json"]) == 1
    assert "other.json" in capsys.readouterr().err


@pytest.mark.parametrize("name", WORKLOADS)
def test_the_rivals_compute_what_they_are_said_to(name):
    contest = rivals.Contest(small(name), rivals.Setting())
    contest.check_pacx()
    for rival in ("plain", "unfold"):
        assert contest.rival(rival).forward().shape == contest.grad_y.shape
    for rival in ("opencv", "kornia"):
        assert (contest.rival(rival) is not None) == (name == "bilateral")


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize("fits", [True, False])
def test_a_wrong_result_is_not_timed(monkeypatch, direction, fits):
    contest = rivals.Contest(small("tiny")._replace(size=(2, 40, 40)), rivals.Setting())
    if not fits:
        monkeypatch.setattr(contest, "_unfolded_bytes", lambda _: 1 << 60)
    contest.check_pacx()

    def spoil(run):
        if run.step == direction:
            next(iter(run.outputs.values())).to_numpy().flat[0] = float("nan")

    watch(monkeypatch, "numba_cpu", spoil)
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


def test_the_quick_studies_give_rows():
    assert tuple(studies.STUDIES) == STUDY_NAMES
    rows = studies.run_studies(STUDY_NAMES[:5], [small("refine")], rivals.Setting(), 2, print)
    assert len({row["question"] for row in rows}) == 10
