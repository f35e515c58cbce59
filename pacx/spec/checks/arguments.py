"""From a public function's arguments to a `Call`, checking all that needs no array."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from pacx.affinity import Gaussian, InversePower
from pacx.spec.checks import limits
from pacx.spec.checks.values import (
    check_flag,
    check_integer,
    check_parameter,
    check_per_axis,
    type_name,
)
from pacx.spec.problem import (
    FLOAT_DTYPES,
    PARAMETERS,
    AffinityKind,
    Array,
    Call,
    Numbers,
    Operator,
    Options,
)

_DEFAULT_AFFINITY = Gaussian()
_REQUIRED = {"conv": ("x", "weight"), "pool": ("x",), "kernel": ("guide",)}


def check_arguments(
    operator: Operator,
    transposed: object,
    x: Array = None,
    weight: Array = None,
    bias: Array = None,
    kernel_size: object = None,
    stride: object = 1,
    padding: Any = 0,
    output_padding: object = 0,
    dilation: object = 1,
    groups: object = 1,
    guide: Array = None,
    kernel: Array = None,
    mask: Array = None,
    affinity: object = None,
    normalize: object = False,
    return_mask: object = False,
    backend: str | None = None,
) -> Call:
    """The call that these arguments describe. Pooling, too, may have a bias here."""
    given = {"x": x, "guide": guide, "kernel": kernel, "mask": mask, "weight": weight, "bias": bias}
    arrays = {name: array for name, array in given.items() if array is not None}
    for name in _REQUIRED[operator]:
        if name not in arrays:
            raise TypeError(f"{name} must be an array, got None")
    normalize = check_flag("normalize", normalize)

    kind: AffinityKind | None = None
    numbers: tuple[Numbers, ...] = ()
    if kernel is not None:
        _refuse_beside_kernel(
            guide=guide, affinity=affinity, mask=mask, normalize=normalize or None
        )
    elif guide is None:
        raise ValueError("guide and kernel are both None: expected a guide, or kernel=K")
    else:
        affinity = _DEFAULT_AFFINITY if affinity is None else affinity
        kind = _affinity_kind(affinity)
        numbers = _split_parameters(affinity, arrays)

    options = check_options(
        operator,
        transposed,
        kernel_size,
        stride,
        padding,
        output_padding,
        dilation,
        groups,
        kind,
        getattr(affinity, "channel_wise", False),
        getattr(affinity, "asymmetric", False),
        normalize,
        return_mask,
        numbers,
    )
    if backend is not None and not isinstance(backend, str):
        raise TypeError(f"backend must be a name or None, got {type_name(backend)}")
    return Call(options, arrays, backend)


def check_options(
    operator: Operator,
    transposed: object,
    kernel_size: object,
    stride: object,
    padding: Any,
    output_padding: object,
    dilation: object,
    groups: object,
    affinity: AffinityKind | None = None,
    channel_wise: object = False,
    asymmetric: object = False,
    normalize: object = False,
    return_mask: object = False,
    numbers: tuple[Numbers, ...] = (),
) -> Options:
    """The part of a call that holds no array."""
    transposed = check_flag("transposed", transposed)
    if not isinstance(padding, str):
        padding = check_per_axis("padding", padding, 0, limits.MAX_PADDING)
    elif transposed or padding != "same":
        allowed = "when transposed" if transposed else "or 'same'"
        raise ValueError(f"padding must be an integer or one per axis {allowed}, got {padding!r}")
    return Options(
        operator,
        transposed,
        None
        if operator == "conv"
        else check_per_axis("kernel_size", kernel_size, 1, limits.MAX_WINDOW),
        check_per_axis("stride", stride, 1, limits.MAX_STRIDE),
        padding,
        check_per_axis("output_padding", output_padding, 0, limits.MAX_DILATION),
        check_per_axis("dilation", dilation, 1, limits.MAX_DILATION),
        check_integer("groups", groups, 1, limits.MAX_ELEMENTS),
        affinity,
        check_flag("channel_wise", channel_wise),
        check_flag("asymmetric", asymmetric),
        check_flag("normalize", normalize),
        check_flag("return_mask", return_mask),
        numbers,
    )


def check_wrt(wrt: object, dtypes: Mapping[str, str]) -> tuple[str, ...]:
    """The names of the gradients to compute, for a call whose arrays have these dtypes."""
    known = [name for name, dtype in dtypes.items() if dtype in FLOAT_DTYPES and name != "mask"]
    if wrt is None:
        return tuple(known)
    if not isinstance(wrt, Iterable):
        raise TypeError(f"wrt must be a sequence of names, got {type_name(wrt)}")
    names = [wrt] if isinstance(wrt, str) else list(wrt)
    for name in names:
        if not isinstance(name, str) or name not in known:
            raise ValueError(
                f"wrt names {name!r}, expected float arrays of this call: {', '.join(known)}"
            )
    return tuple(dict.fromkeys(names))


def _refuse_beside_kernel(**arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(
                f"{name} was given together with kernel: a ready kernel takes guide=None and no "
                "affinity, normalize or mask (pass those to adapting_kernel)"
            )


def _affinity_kind(affinity: object) -> AffinityKind:
    if isinstance(affinity, Gaussian):
        return "gaussian"
    if isinstance(affinity, InversePower):
        return "inverse_power"
    raise TypeError(
        f"affinity must be a pacx.Gaussian, a pacx.InversePower or None, got {type_name(affinity)}"
    )


def _split_parameters(affinity: object, arrays: dict[str, Array]) -> tuple[Numbers, ...]:
    """Adds the parameters that are arrays to `arrays`, and returns the others."""
    numbers = []
    for name in PARAMETERS:
        value = getattr(affinity, name, None)
        if value is not None:
            plain = check_parameter(name, value)
            if plain is None:
                arrays[name] = value
            else:
                numbers.append(plain)
    return tuple(numbers)
