"""Seeing what happens. Any layer may report to `hooks` and `registry`, and the rest listen."""
