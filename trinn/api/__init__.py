"""What users call. `trinn` itself exports the public names."""
