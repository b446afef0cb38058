"""Running compilers, and keeping what they make. Each device has its own compiler module."""
