"""Floor, peers and tokenloss, interleaved in one process: `python -m benchmarks --help`."""
