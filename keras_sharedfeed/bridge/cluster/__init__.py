"""Workers that step together, and training under tf.distribute's strategies."""
