"""Measurements of trinn beside other engines, and the public models that they use."""
