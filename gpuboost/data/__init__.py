"""Input data: schema inference, encoding, label validation, bin edges and validation splits."""
