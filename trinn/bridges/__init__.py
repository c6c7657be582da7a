"""What `trinn.aio` and `trinn.sync` are made of: a trio loop in a thread, and the ways in and out of it."""
