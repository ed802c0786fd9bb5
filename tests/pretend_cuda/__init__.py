"""A pretend CUDA device, for running the GPU path on a machine that has none.

Its tensors are CPU tensors whose memory is labelled `cuda:0`, so they hold real numbers. It refuses
what CUDA refuses, refuses races that CUDA would let corrupt a result, and counts what the host asks
of it. It says nothing of speed. It runs generated kernels in Triton's interpreter, and a traced program where a
GPU would run Inductor's code. Mixed precision follows the CPU's rules.

    pytest --pretend-cuda tests/gpu
    PYTHONPATH=tests:tests/pretend_cuda/site noeira train env=half_cheetah agent=sac
"""

from pretend_cuda.libraries import install
from pretend_cuda.timeline import StreamRace, counting

__all__ = ["StreamRace", "counting", "install"]
