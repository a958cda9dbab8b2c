"""Import of CatBoost's JSON model files."""
