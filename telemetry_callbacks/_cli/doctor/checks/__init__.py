"""The doctor's checks. Each takes a `Bench` and gives a `Verdict`, and `suites.py` says which run where."""
