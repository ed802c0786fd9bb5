"""Compiles a traced program for a CPU, so that each thread takes its rows through a whole forward and backward pass.

`lowering` turns torch's operators into the `operations` on memory. `schedule` deals those into stages that threads
share, `loops` and `source` write them as C++, and `kernel` builds that and runs it on the threads of `runtime.cpp`.
"""
