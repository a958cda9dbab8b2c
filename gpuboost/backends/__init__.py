"""The primitives of training and inference, for each kind of device. ``protocol`` defines them.

``numpy`` is the reference implementation. ``numba`` and ``cuda`` must match it bit for bit, and
keep each stage in a module of the same name.
"""
