"""NumPy in place of Thrust's sort and cuRAND's generators, which CuPy has only as machine code."""

import ctypes
import importlib
import math

import numpy as np


def install():
    cupy = importlib.import_module("cupy")
    runtime, generators = cupy.cuda.runtime, []

    def sort(dtype, address, keys, shape, descending=False):
        assert not descending
        memory = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(address)
        rows = np.frombuffer(memory, dtype).reshape(shape)  # a device's memory is the host's
        cupy.cuda.get_current_stream().launch_host_func(np.ndarray.sort, rows)

    def create(method):
        generators.append(np.random.default_rng())
        return len(generators) - 1

    def seed(generator, value):
        generators[generator] = np.random.default_rng(int(value))

    def drawing(dtype, draw):
        def generate(generator, address, size, *parameters):
            values = draw(generators[generator], size, *parameters).astype(dtype)
            kind, stream = runtime.memcpyHostToDevice, cupy.cuda.get_current_stream().ptr
            runtime.memcpyAsync(address, values.ctypes.data, values.nbytes, kind, stream)

        return generate

    def uniform(generator, size):
        return 1 - generator.random(size)

    def normal(generator, size, mean, deviation):
        return generator.normal(mean, deviation, size)

    class Generator:
        def __init__(self, seed=None):
            self.host = np.random.default_rng(seed)

        def __getattr__(self, name):
            return lambda *args, **kwargs: cupy.asarray(getattr(self.host, name)(*args, **kwargs))

    importlib.import_module("cupy.cuda.thrust").sort = sort
    cupy.random.default_rng = Generator
    try:
        from cupy_backends.cuda.libs import curand
    except ImportError:  # then cupy.random.random fails, as it would on a card
        return
    vars(curand).update(
        createGenerator=create,
        destroyGenerator=lambda generator: None,
        setPseudoRandomGeneratorSeed=seed,
        setGeneratorOffset=lambda generator, offset: None,
        generateUniform=drawing(np.float32, uniform),
        generateUniformDouble=drawing(np.float64, uniform),
        generateNormal=drawing(np.float32, normal),
        generateNormalDouble=drawing(np.float64, normal),
    )
