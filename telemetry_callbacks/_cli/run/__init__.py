"""`run`: measure the training in a command whose script has no callback.

`command.py` sets variables and replaces itself with the command. In each Python that then starts,
`startup/` waits for a framework to be imported, and `attach.py` puts the measuring in place.
"""
