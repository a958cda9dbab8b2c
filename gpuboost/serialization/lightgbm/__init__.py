"""Import of LightGBM's text model files."""
