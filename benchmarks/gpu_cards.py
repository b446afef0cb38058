"""What the driver says of three cards, from the CUDA programming guide and NVIDIA's data sheets."""

from scanengine.gpu.device import Limits

A100 = Limits(
    multiprocessors=108,
    shared_bytes=163 * 1024,
    launches_cooperatively=True,
    major=8,
    minor=0,
    registers_per_multiprocessor=65536,
    threads_per_multiprocessor=2048,
    blocks_per_multiprocessor=32,
    shared_bytes_per_multiprocessor=164 * 1024,
    kilohertz=1_410_000,
    float64_slowdown=2,
    has_watchdog=False,
)
RTX_4090 = A100._replace(
    multiprocessors=128,
    shared_bytes=99 * 1024,
    minor=9,
    threads_per_multiprocessor=1536,
    blocks_per_multiprocessor=24,
    shared_bytes_per_multiprocessor=100 * 1024,
    kilohertz=2_520_000,
    float64_slowdown=64,
    has_watchdog=True,
)
H100 = A100._replace(
    multiprocessors=132,
    shared_bytes=227 * 1024,
    major=9,
    shared_bytes_per_multiprocessor=228 * 1024,
    kilohertz=1_980_000,
)
CARDS = {card.architecture: card for card in (A100, RTX_4090, H100)}
