"""Makes a pausable run repeat itself: it is recorded, and each later attempt replays the recording.

Checkpoints store that recording. So the names of strands and sites, the points at which a turn ends
and the way that entropy is derived are all part of their format, and must not change.
"""
