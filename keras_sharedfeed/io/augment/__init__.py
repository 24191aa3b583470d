"""`augment`: the work of Keras's image layers, done by OpenCV in a producer."""
