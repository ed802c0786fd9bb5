"""The machine and the process: devices, threads, memory, files, child processes and random streams."""
