"""Keeps the C allocator from returning each chunk of a transfer to the kernel."""

_BLOCK_BYTES = 2 * 2**20


def keep_freed_chunks() -> None:
    """Without this, every chunk is faulted in anew, which is a third of a transfer's cost.

    Once glibc has freed one mapped block, it serves smaller ones from its heap, and keeps twice
    that size free there: see M_MMAP_THRESHOLD in mallopt(3). The block itself is never touched.
    """
    bytes(_BLOCK_BYTES)
