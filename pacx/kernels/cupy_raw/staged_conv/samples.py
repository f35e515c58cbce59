"""Small calls that reach each path of the staged convolutions."""

from pacx.kernels.cupy_raw.plan.variant import Sample

SAMPLES = (
    Sample(
        "conv",
        {"x": (1, 20, 11, 37), "guide": (1, 3, 11, 37), "weight": (7, 20, 3, 3), "bias": (7,)},
        {"padding": "same"},
        ("bfloat16", "tf32"),
    ),
    Sample(
        "conv_transpose",
        {"x": (2, 16, 9, 21), "guide": (2, 12, 18, 42), "weight": (16, 24, 3, 3)},
        {"stride": 2, "padding": 1, "output_padding": 1},
        ("float16",),
        channels_last=True,
    ),
    # Rows of whole vectors, in patches so wide that there is room for only one buffer.
    Sample(
        "conv",
        {"x": (1, 9, 4, 68), "guide": (1, 3, 4, 68), "weight": (5, 9, 9, 9)},
        {"padding": "same", "dilation": (1, 31), "normalize": True},
        ("tf32",),
    ),
    Sample(
        "conv",
        {"x": (1, 40, 9, 9), "guide": (1, 3, 9, 9), "mask": (1, 1, 9, 9), "weight": (8, 20, 3, 3)},
        {"padding": 1, "groups": 2, "border": "reflect"},
        ("float16",),
    ),
    Sample(
        "conv",
        {"x": (1, 8, 320), "guide": (1, 2, 320), "weight": (8, 8, 5)},
        {"padding": 2, "stride": 4},
        ("float16",),
    ),
    # Small volumes side by side, with two heads.
    Sample(
        "conv",
        {"x": (5, 24, 4, 13, 14), "kernel": (5, 2, 3, 3, 3, 2, 7, 7), "weight": (9, 24, 3, 3, 3)},
        {"padding": 1, "stride": 2},
        ("float16",),
        channels_last=True,
    ),
)
