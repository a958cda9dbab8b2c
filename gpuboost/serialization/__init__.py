"""Saving, loading and dumping models: the native JSON format, XGBoost's formats and ONNX."""
