"""Choose the rounds, and the parameters that the user left unset, from the training data.

Every choice rests on the table's shape and on exact metrics, never on time, so it is the same on
every device. docs/defaults.md describes the method.
"""
