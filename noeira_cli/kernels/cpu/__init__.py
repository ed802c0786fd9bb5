"""Compiles a traced program for a CPU, so that each thread takes its rows through a whole forward and backward pass.

`builder` lays out the plan's sums and products. `loops` and `source` write its stages as C++, and
`kernel` builds that and runs it on the threads of `runtime.cpp`.
"""
