"""TensorFlow's strategies: mirrored replicas, and parameter servers."""
