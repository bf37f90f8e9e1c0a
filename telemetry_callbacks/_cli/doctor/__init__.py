"""The `doctor` command: runs small jobs with planted costs to check the library on this machine."""
