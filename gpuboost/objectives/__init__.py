"""Objectives: each class owns its parameters, label checks, intercept, link and gradients."""
