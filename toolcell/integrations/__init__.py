"""toolcell under other agents. Each module needs its extra, and this package needs none."""
