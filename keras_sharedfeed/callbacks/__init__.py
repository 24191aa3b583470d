"""The Keras callbacks: the loggers for TensorBoard, and backup."""
