"""`keras.distribution` over several processes, on JAX and on torch."""
