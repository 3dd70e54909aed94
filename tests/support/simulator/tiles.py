"""Which tile of C a workgroup writes. `test_first_last_and_random_tiles` holds the kernels to it."""

from mxfp4mm.submission import Portable


def tile_shape(config):
    return config.block_m, config.block_n if isinstance(config, Portable) else 16 * config.strips


def piece_of_b(workgroup):
    """For the native kernel: the number of the workgroup's column tile and share of K."""
    return 8 * workgroup[1] + workgroup[0] % 8


def tile_of(config, n, workgroup):
    """(row tile, column tile), or None for a workgroup that only pads the grid."""
    if isinstance(config, Portable):
        return workgroup[:2]
    split, column_tile = divmod(piece_of_b(workgroup), n // (16 * config.strips))
    return (workgroup[0] // 8, column_tile) if split < config.splits else None
