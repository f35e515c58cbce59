"""The script that counts the workloads' work, against counts made by hand."""

from benchmarks import cuda_counts
from benchmarks.cuda_workloads import plan_workload
from pacx.bench.workloads import WORKLOADS


def test_a_fused_filter_moves_each_picture_once():
    forward, _ = plan_workload(WORKLOADS["bilateral"], "float32", 90)
    assert cuda_counts.traffic(forward) == 3 * (3 * 2160 * 3840 * 4)


def test_bank_conflicts_and_occupancy():
    assert [cuda_counts.bank_ways(range(0, 32 * gap, gap)) for gap in (1, 2, 32, 33)] == [
        1,
        2,
        32,
        1,
    ]
    assert cuda_counts.resident_warps(registers=128, shared_bytes=0) == 16
    assert cuda_counts.resident_warps(registers=32, shared_bytes=100_000) == 8


def test_the_script_prints_both_tables(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["cuda_counts", "--only", "tiny"])
    cuda_counts.main()
    printed = capsys.readouterr().out
    assert printed.startswith("Computed, not measured")
    assert "| tiny | forward | 3 |" in printed
    assert "16 x 128 x 16, 16.00 products for each needed" in printed
