"""toolcell under other people's agents. Each module needs its extra, and this package needs none."""
