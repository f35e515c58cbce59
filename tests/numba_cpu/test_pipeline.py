"""The shortened compiler gives Python's loops, and leaves Numba as it was for others."""

import numba
import pytest

from pacx.kernels.numba_cpu.pipeline import RoutineCompiler

FIRST = 7


def compiled(function):
    return numba.cfunc("int64(int64, int64, int64)", pipeline_class=RoutineCompiler)(function)


def loops(start, stop, step):
    total, last = FIRST, -99
    for i in range(start, stop, step):
        for last in range(i):
            total = 3 * total + last
        for j in range(i, 2):
            total = 5 * total + j
    return 100 * total + last


def backwards(start, stop, _):
    total = 0
    for i in range(start, stop, -1):
        total += i
    return total


def test_loops_visit_what_they_do_in_python():
    level, routine = numba.config.OPT, compiled(loops).ctypes
    for bounds in [(0, 4, 1), (-3, 5, 4), (-3, 6, 4), (2, 2, 1), (5, -5, 2), (3, 4, 2**40)]:
        assert routine(*bounds) == loops(*bounds)
    assert level is numba.config.OPT


def test_a_step_below_zero_is_refused_in_routines_alone():
    level = numba.config.OPT
    with pytest.raises(ValueError, match="step of a range must be above zero"):
        compiled(backwards)
    assert level is numba.config.OPT
    assert numba.njit(backwards)(3, 0, 0) == 6
