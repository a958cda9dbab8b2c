"""Edits of JSON model files, for the tests of validation."""

import json


def replace_json_value(path, keys, value):
    """Return the content of the JSON file ``path``, with ``value`` at the nested ``keys``."""
    document = json.loads(path.read_bytes())
    container = document
    for key in keys[:-1]:
        container = container[key]
    container[keys[-1]] = value
    return json.dumps(document).encode()
