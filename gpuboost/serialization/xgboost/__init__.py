"""Import and export of XGBoost's JSON and UBJSON model files, without XGBoost itself."""
