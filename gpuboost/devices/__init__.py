"""Select a backend for the ``device`` parameter, and self-test a GPU before its first use."""
