"""Compares any backend with `reference`, for pacx's tests and for yours."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pacx import api
from pacx.adapters import common_adapter
from pacx.adapters.base import EagerAdapter
from pacx.adapters.numpy import ADAPTER as NUMPY
from pacx.settings import chosen_backend
from pacx.spec.checks.arguments import check_wrt
from pacx.spec.problem import Call

__all__ = ["assert_matches_reference"]

# The largest error allowed, over the expected array's largest magnitude or 1 if that is larger.
_TOLERANCES = {"float64": 1e-10, "float32": 5e-5, "float16": 4e-3, "bfloat16": 3e-2}


def assert_matches_reference(
    function: Callable[..., Any], /, *args: Any, tolerance: float | None = None, **kwargs: Any
) -> dict[str, float]:
    """Checks `function(*args, **kwargs)`, and every gradient, against the `reference` backend.

    The call runs as given, so `backend=` and the arrays choose what is tested. The reference runs
    in float64 on host copies, and unfolds them: keep the arrays small.

    Args:
        function: `conv`, `conv_transpose`, `pool`, `pool_transpose` or `adapting_kernel`.
        tolerance: The largest error allowed, over the expected array's largest magnitude or 1.
            The default follows the coarser of the array's dtype and the result's: 1e-10 for
            float64, 5e-5 for float32, 4e-3 for float16 and TF32, and 3e-2 for bfloat16.

    Returns:
        That error for `y`, for any `output_mask`, and for each gradient as `grad_{name}`.

    Raises:
        AssertionError: An error is too large, or a shape, dtype, NaN or infinity differs.
    """
    call = api.bind(function, args, kwargs)
    adapter = common_adapter(call.arrays)
    result, pullback = api.vjp(function, *args, **kwargs)
    outputs = result if call.options.return_mask else (result,)
    prepared = adapter.prepare(call._replace(backend=chosen_backend(call.backend)))
    dtypes = prepared.dtypes

    noise = np.random.default_rng(0).standard_normal(prepared.problem.result_shape)
    grad_y = adapter.from_numpy(noise, dtypes["y"], prepared.device)
    names = check_wrt(None, {name: dtypes[name] for name in call.arrays})
    copies = {name: adapter.to_numpy(a).astype(np.float64) for name, a in call.arrays.items()}
    oracle = Call(call.options, copies, "reference")
    expected = NUMPY.forward(oracle)
    expected_gradients = NUMPY.backward(oracle, adapter.to_numpy(grad_y), names)
    gradients = pullback(grad_y)

    pairs = list(zip(("y", "output_mask"), outputs, expected, (dtypes["y"], "bool"), strict=False))
    pairs += [(f"grad_{n}", gradients[n], expected_gradients[n], dtypes[n]) for n in names]
    errors, precision = {}, dtypes["y"]
    on_tensor_cores = prepared.device.kind == "cuda" and call.options.operator == "conv"
    if precision == "float32" and on_tensor_cores and isinstance(adapter, EagerAdapter):
        precision = "float16" if adapter.context(prepared.device).allow_tf32 else precision
    for name, array, truth, dtype in pairs:
        found, wanted = adapter.describe(name, array), (truth.shape, dtype, prepared.device)
        if found != wanted:
            raise AssertionError(f"{name} has shape, dtype and device {found}, expected {wanted}")
        allowed = max(_TOLERANCES.get(dtype, 0.0), _TOLERANCES[precision])
        allowed = allowed if tolerance is None else tolerance
        errors[name] = relative_error(adapter.to_numpy(array), truth)
        if not errors[name] <= allowed:
            raise AssertionError(
                f"{function.__name__}: {name} differs from the reference by {errors[name]:.3g} "
                f"of its largest magnitude, more than {allowed:.3g}"
            )
    return errors


def relative_error(found: NDArray[Any], expected: NDArray[Any]) -> float:
    """Infinite if the two are not finite at the same places."""
    finite = np.isfinite(expected)
    if not np.array_equal(np.isfinite(found), finite):
        return float("inf")
    found, expected = found[finite].astype(np.float64), expected[finite].astype(np.float64)
    return float(np.abs(found - expected).max(initial=0) / np.abs(expected).max(initial=1))
