"""Valid calls of the five functions, over geometry, shapes, options, strides and dtypes."""

import numpy as np
from hypothesis import assume
from hypothesis import strategies as st

import pacx

FUNCTIONS = [pacx.conv, pacx.conv_transpose, pacx.pool, pacx.pool_transpose, pacx.adapting_kernel]
LAYOUTS = ["contiguous", "channels_last", "reversed", "sliced", "unaligned", "swapped", "frozen"]


def with_layout(array, layout):
    """The same values, laid out another way in memory."""
    if array.ndim == 0 or layout == "contiguous":
        return array
    if layout == "channels_last" and array.ndim > 2:
        return np.moveaxis(np.ascontiguousarray(np.moveaxis(array, 1, -1)), -1, 1)
    if layout == "reversed":
        return np.flip(np.flip(array).copy())
    if layout == "sliced":
        return np.repeat(array, 2, axis=-1)[..., ::2]
    if layout == "unaligned":
        return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)
    if layout == "swapped":
        return array.astype(array.dtype.newbyteorder())
    frozen = array.copy()
    frozen.flags.writeable = False
    return frozen


@st.composite
def axes(draw, transposed, odd, largest):
    """One axis: input, output, window, stride, padding, dilation and output padding."""
    k = draw(st.sampled_from([3, 1, 5] if odd else [3, 1, 2, 4]))
    s, d = draw(st.sampled_from([1, 1, 2, 3])), draw(st.sampled_from([1, 1, 2, 3]))
    reach = d * (k - 1)
    p = draw(st.integers(0, reach + 1))
    if transposed:
        extra = draw(st.integers(0, max(s, d) - 1))
        least = max(1, -((reach + extra - 2 * p) // s) + 1)
        n = least + draw(st.integers(0, largest // s))
        return n, (n - 1) * s - 2 * p + reach + 1 + extra, k, s, p, d, extra
    n = max(1, reach + 1 - 2 * p) + draw(st.integers(0, largest))
    return n, (n + 2 * p - reach - 1) // s + 1, k, s, p, d, 0


@st.composite
def affinities(draw, rng, dtype, channels, rank, channel_wise):
    def parameter(low, high, count=None):
        shape = draw(st.sampled_from([(), (count,)])) if count else ()
        values = np.asarray(rng.uniform(low, high, shape), dtype)
        return values if draw(st.booleans()) else values.tolist()

    options = {"channel_wise": channel_wise}
    if draw(st.integers(0, 3)) == 0:
        size = [draw(st.sampled_from([3, 1])) for _ in range(rank)]
        smoothing = (rng.uniform(0.5, 1.5, size) / np.prod(size)).astype(dtype)
        options["smoothing"] = smoothing if draw(st.booleans()) else smoothing.tolist()
    if draw(st.booleans()):
        spatial = parameter(2, 5, rank) if draw(st.booleans()) else None
        return pacx.Gaussian(parameter(0.8, 2, channels), spatial, **options)
    count = channels if channel_wise else None
    alpha, exponent = parameter(0.1, 1, count), parameter(-0.7, 1.5, count)
    return pacx.InversePower(alpha, exponent, asymmetric=draw(st.booleans()), **options)


@st.composite
def calls(
    draw,
    dtypes=("float32", "float64"),
    layouts=("contiguous",),
    largest=(70, 12, 3),
    functions=FUNCTIONS,
):
    """A function and its keyword arguments. `largest` bounds an axis's size, by rank."""
    function = draw(st.sampled_from(functions))
    alone = function is pacx.adapting_kernel
    transposed = draw(st.booleans()) if alone else "transpose" in function.__name__
    guided = alone or draw(st.integers(0, 3)) > 0
    rank = draw(st.sampled_from([2, 1, 2, 3]))
    drawn = [draw(axes(transposed, guided, largest[rank - 1])) for _ in range(rank)]
    size, output, window, stride, padding, dilation, extra = zip(*drawn, strict=True)
    assume(np.prod(output) * np.prod(window) <= 20_000)
    dtype = draw(st.sampled_from(dtypes))
    rng = np.random.default_rng(draw(st.integers(0, 2**16)))

    def normal(*shape, scale=1.0):
        values = (scale * rng.standard_normal(shape)).astype(dtype)
        return with_layout(values, draw(st.sampled_from(layouts)))

    batch = draw(st.sampled_from([1, 2, 3]))
    batches = st.sampled_from([batch, 1])
    groups = draw(st.sampled_from([1, 1, 2, 3]))
    channels = groups * draw(st.sampled_from([2, 1, 3, 5]))
    heads = draw(st.sampled_from([1, 1, *(h for h in range(2, 7) if channels % h == 0)]))
    call = {"stride": stride, "padding": padding, "dilation": dilation}
    if transposed:
        call["output_padding"] = extra
    if alone:
        call |= {"transposed": transposed, "kernel_size": window}
    elif "conv" in function.__name__:
        outputs = draw(st.sampled_from([2, 1, 5, 9]))
        pair = (channels, outputs) if transposed else (groups * outputs, channels // groups)
        call |= {"groups": groups, "weight": normal(*pair, *window, scale=0.3)}
        call["bias"] = normal(groups * outputs) if draw(st.booleans()) else None
    else:
        call |= {"kernel_size": window, "weight": normal(*window) if draw(st.booleans()) else None}
    if not alone:
        call["x"] = normal(batch, channels, *size)
    if not guided:
        kernel = normal(draw(batches), heads, *window, *output)
        return function, call | {"guide": None, "kernel": kernel}

    guide_channels = heads if heads > 1 else draw(st.integers(1, 4))
    space = output if transposed else size
    call["guide"] = normal(draw(batches), guide_channels, *space, scale=0.6)
    call["affinity"] = draw(affinities(rng, dtype, guide_channels, rank, heads > 1))
    call["normalize"], call["return_mask"] = draw(st.booleans()), draw(st.booleans())
    if draw(st.booleans()):
        mask = rng.random((draw(batches), 1, *size)) > 0.4
        if draw(st.booleans()):
            mask = (mask * rng.uniform(0.2, 2, mask.shape)).astype(dtype)
        call["mask"] = with_layout(mask, draw(st.sampled_from(layouts)))
    return function, call
