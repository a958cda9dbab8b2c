"""Prediction and SHAP values of a trained model, on any input and any device."""
