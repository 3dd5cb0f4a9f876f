"""Keeps the order of sets across a save, so that a step's replay finds them as the step did.

A set's order follows from the history of its hash table, which a pickle does not keep. So the table
is saved too. The layout is that of CPython's `setobject.h`.
"""

import ctypes
from collections.abc import Iterable
from ctypes import c_ssize_t, c_void_p, py_object
from typing import Any

from engine import c_api

AnySet = set[Any] | frozenset[Any]
# The set, its members in order, the slot of each, the hash in each slot, and where `pop` goes on.
Table = tuple[AnySet, list[object], list[int], bytes, int]

_MAX_SLOTS = 2**20  # For one variable. Further sets are saved without their order.
_SMALL_SLOTS = 8
_SLOT_BYTES = 2 * ctypes.sizeof(c_ssize_t)
_REMOVED = -1  # The hash in a slot whose member has been removed.


class _SetObject(ctypes.Structure):
    _fields_ = (
        ("header", ctypes.c_char * object.__basicsize__),
        ("fill", c_ssize_t),
        ("used", c_ssize_t),
        ("mask", c_ssize_t),
        ("table", c_void_p),
        ("hash", c_ssize_t),
        ("finger", c_ssize_t),
        ("small_table", c_ssize_t * (2 * _SMALL_SLOTS)),  # Each slot is a key and a hash.
        ("weak_references", c_void_p),
    )


_IS_KNOWN = ctypes.sizeof(_SetObject) == set.__basicsize__
_copy = c_api.function("PyBytes_FromStringAndSize", py_object, c_void_p, c_ssize_t)
_allocate = c_api.function("PyMem_Malloc", c_void_p, ctypes.c_size_t)
_free = c_api.function("PyMem_Free", None, c_void_p)


def tables(sets: Iterable[AnySet]) -> list[Table]:
    found, room = [], _MAX_SLOTS if _IS_KNOWN else 0
    for each in sets:
        fields = _SetObject.from_address(id(each))
        if (size := fields.mask + 1) > room or not (fields.fill or fields.finger):
            continue
        room -= size
        members = {id(member): member for member in list(each)}
        # A thread may change the set, so its table is read with no Python code in between.
        words = memoryview(_copy(fields.table, (fields.mask + 1) * _SLOT_BYTES)).cast("l")
        slots = [slot for slot, key in enumerate(words[::2]) if key in members]
        ordered = [members[words[2 * slot]] for slot in slots]
        found.append((each, ordered, slots, words[1::2].tobytes(), fields.finger))
    return found


def restore(table: Table) -> None:
    """Do nothing if a hash has changed, as one that follows an address does."""
    target, members, slots, packed, finger = table
    hashes, own = memoryview(packed).cast("l").tolist(), {member: member for member in target}
    if not _IS_KNOWN or len(members) != len(own) or len(members) != len(target):
        return
    words = [0] * (2 * len(hashes))
    words[1::2] = hashes
    for member, slot in zip(members, slots, strict=True):
        if member not in own or hash(member) != hashes[slot]:
            return
        words[2 * slot] = id(own[member])
    removed = [slot for slot, value in enumerate(hashes) if value == _REMOVED]
    marker = _removed_marker()
    for slot in removed:
        words[2 * slot] = marker
    _replace_table(target, words, len(members) + len(removed), finger)


def _removed_marker() -> int:
    emptied = {0}
    emptied.remove(0)
    marker: int = _SetObject.from_address(id(emptied)).small_table[0]
    return marker


def _replace_table(target: AnySet, words: list[Any], fill: int, finger: int) -> None:
    """The members are the same objects, so no reference count changes."""
    fields, slots = _SetObject.from_address(id(target)), len(words) // 2
    small, old = id(target) + _SetObject.small_table.offset, fields.table
    if new := small if slots == _SMALL_SLOTS else _allocate(slots * _SLOT_BYTES):
        storage = (c_ssize_t * len(words)).from_address(new)
        storage[:], fields.table, fields.mask, fields.fill = words, new, slots - 1, fill
        fields.finger = finger
        if old != small:
            _free(old)
