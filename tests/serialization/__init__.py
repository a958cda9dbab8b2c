"""Tests of ``gpuboost.serialization``."""
