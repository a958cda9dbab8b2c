"""The state, rounds and evaluation of one fit, independent of the backend."""
