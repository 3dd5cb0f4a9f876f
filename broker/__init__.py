"""The trusted side: it serves connections, relays messages and ends runs."""
