"""The parts of ``perform.pyx`` that no device owns, and the assembler of its instructions."""
