"""The in-memory representation of a trained model, and the arrays derived from it."""
