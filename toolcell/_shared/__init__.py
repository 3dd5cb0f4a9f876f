"""What the SDK and the server must agree on. Nothing here does I/O or imports a network library."""

__version__ = "0.1.0"
