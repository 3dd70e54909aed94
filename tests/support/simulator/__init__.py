"""A functional simulator for the gfx950 instructions that our kernels compile to.

It is test equipment: whatever it does not know is an error, never a guess. The semantics follow
the pseudo-code of AMD's CDNA 4 ISA guide and, for the MFMA's lanes, AMD's emulator rocjitsu.
"""
