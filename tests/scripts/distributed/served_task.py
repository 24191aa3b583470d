"""Serves as one task of a parameter-server cluster. The chief says when it has connected."""

import time

import tensorflow as tf

import keras_sharedfeed as sf

sf.serve()
tf.distribute.ParameterServerStrategy(tf.distribute.cluster_resolver.TFConfigClusterResolver())
print("up")
time.sleep(600)
