"""A program's HTTP requests, checked and made in the orchestrator.

`options.py`, `errors.py` and `transfer.py` import without the extra `http`.
"""
