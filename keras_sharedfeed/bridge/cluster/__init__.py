"""Training under tf.distribute's strategies."""
