"""Collective operations between the ranks of a distributed fit, and their transports."""
