"""The machine: devices, threads, memory and the NVIDIA driver."""
