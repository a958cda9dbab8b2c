"""Helpers that depend on no other gpuboost package."""
