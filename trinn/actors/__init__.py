"""When things run: op actors, device actors, the TensorManager and the executors."""
