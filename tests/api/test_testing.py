"""`assert_matches_reference` fails for wrong results of any size, and passes right ones."""

import pytest
import torch

import pacx
from pacx.testing import assert_matches_reference
from tests.watching import watch


def pictures(scale, dtype):
    x, guide = torch.randn(2, 1, 2, 8, 8, generator=torch.Generator().manual_seed(0))
    return (scale * x).to(dtype), guide


@pytest.mark.parametrize("spoiled", ["y", "guide"])
@pytest.mark.parametrize(("scale", "dtype"), [(0.003, torch.bfloat16), (1e-7, torch.float32)])
def test_zeros_do_not_pass_for_small_values(monkeypatch, scale, dtype, spoiled):
    arguments, options = (pacx.pool, *pictures(scale, dtype), 3), {"normalize": True}
    assert_matches_reference(*arguments, **options)

    def zero(run):
        if spoiled in run.outputs:
            run.outputs[spoiled].to_numpy()[...] = 0

    watch(monkeypatch, "numba_cpu", zero)
    with pytest.raises(AssertionError, match=f"{spoiled} differs"):
        assert_matches_reference(*arguments, **options)
    errors = assert_matches_reference(*arguments, **options, tolerance=0.03)
    assert scale / 10 < max(errors.values()) < 10 * scale


def test_a_result_that_cancels_to_nothing_passes():
    x, guide = pictures(1, torch.float32)
    weight = torch.tensor([[0.0, 0.3, 0.0], [0.3, -1.2, 0.3], [0.0, 0.3, 0.0]])
    assert_matches_reference(pacx.pool, 0 * x + 0.01, 0 * guide, 3, weight=weight)
    assert_matches_reference(pacx.pool, 0 * x + 0.01, guide, 3, normalize=True)
