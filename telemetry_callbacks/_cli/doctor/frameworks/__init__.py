"""One small training job in each framework. Only a child process imports these modules.

A module has two functions. `find_device()` gives the `Device` that the framework trains on by default.
`train(job)` runs a `Job` from a fixed seed, and gives the trained weights as bytes.
"""
