"""Counter-based randomness: a key per (seed, step, parameter), hashed with each entry's position.

Every back end computes the same 32 bits from a key and a position. The hash is lowbias32, whose
constants Chris Wellons found. Weights round with the low half and their decay with the high half;
the two moments take the halves that `key ^ MOMENT_STREAM` gives.
"""

import hashlib

HIGH_WORD_FACTOR = 0x632BE5AB
FIRST_FACTOR = 0x7FEB352D
SECOND_FACTOR = 0x846CA68B
MOMENT_STREAM = 0x5BD1E995
PROBE_STREAM = 0x165667B1
ERROR_STREAM = 0x27D4EB2F
GRADIENT_STREAM = 0x1B873593
PASS_STREAM = 0x2545F491
PROJECTION_STREAM = 0x3C6EF372


def noise_key(seed: int, step: int, index: int) -> int:
    """Hash a seed, step and parameter index to 31 bits, so that the key is always an int32 to a compiled kernel."""
    digest = hashlib.blake2s(b"%d,%d,%d" % (seed, step, index), digest_size=4).digest()
    return int.from_bytes(digest, "little") >> 1
