"""The two commands of `scripts/gpu.sh`."""
