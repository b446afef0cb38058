"""The loop IR: explicit loops, loads and stores, between kernels and C."""
