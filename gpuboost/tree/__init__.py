"""Tree growth policy, written once against the primitives of ``backends.protocol``."""
