"""Whether the loops that the GPU benchmark times still do their work once they are compiled."""

from benchmarks.cost import absent, hlo
from benchmarks.gpu import kernels
from jdelta.backends.device import pallas
from jdelta.backends.device.kernels import XLA


def traffic():
    """For each loop, the bytes that it moves over those that the benchmark takes it to."""
    (gpu,) = absent.gpus(90, 1)
    found = {}
    for name, case in kernels.cases({"pallas": pallas.COMPILED, "xla": XLA}, kernels.SHAPE).items():
        compiled = absent.build(gpu, kernels.loop(case.step, rounds=10), case.state, case.inputs)
        found[name] = sum(kernel.bytes for kernel in hlo.kernels(compiled)) / (10 * case.nbytes)
    return found
