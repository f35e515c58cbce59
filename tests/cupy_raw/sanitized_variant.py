"""Checks a tuned variant's sample in a process that started with a sanitizer's library.

python -m tests.cupy_raw.sanitized_variant thread VARIANT SAMPLE [OLD NEW]
"""

import os
import sys

from pacx.kernels.cupy_raw.plan.choice import VARIANTS
from tests.cupy_raw.variants import check


def main(sanitizer, name, number, *fault):
    del os.environ["LD_PRELOAD"]  # g++ is not what is being tested
    variant = next(variant for variant in VARIANTS if variant.name == name)
    sample = variant.samples[int(number)]
    check(variant, sample, sample.precisions[0], sanitizer=sanitizer, fault=fault or None)


if __name__ == "__main__":
    main(*sys.argv[1:])
