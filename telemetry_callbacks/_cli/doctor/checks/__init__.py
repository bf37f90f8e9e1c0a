"""A check takes a `Bench` and gives a `Verdict`. `suites.py` says which ones run where."""
