"""Hosts a local queue, and forks one child that exits and one that prints its id and stays."""

import os
import sys
import time

import keras_sharedfeed as sf

shared = sf.SharedQueue(os.getcwd())
os.fork() or sys.exit()
os.wait()
os.fork() or print(os.getpid())  # by now the child has let go of the name
time.sleep(600)
