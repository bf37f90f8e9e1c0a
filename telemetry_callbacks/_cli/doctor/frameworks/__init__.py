"""One small training job in each framework.

Only a child process imports these modules. Each has two functions. `find_device()` gives the `CheckedDevice`
that the framework trains on by default. `train(job)` runs a `PlantedJob` from a fixed seed, and gives the
trained weights as bytes.
"""
