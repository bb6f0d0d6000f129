"""Timed comparisons with USB and Pillow. `python -m benchmarks --help` explains how to run them."""
