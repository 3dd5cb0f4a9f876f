"""The kernel mechanisms that confine an executor, one to a module."""
