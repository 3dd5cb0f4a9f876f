"""Patches that lead HTTP libraries to the tool `toolcell.http`, in a job that may use it.

Each looks at the current job whenever it is called, and otherwise leaves the library as it is. So a
client that one step of a session has made follows the next step's setting. Redirects, cookies,
retries and decompression stay the library's own work.
"""
