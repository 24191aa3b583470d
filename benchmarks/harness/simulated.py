"""A simulated accelerator for JAX on the CPU: a step that sleeps, and adds up its busy time.

It is a custom call of XLA's, so JAX dispatches it as it would to a GPU. It needs a C++ compiler.
"""

import ctypes
import functools
import subprocess
import tempfile
import time

import jax
import keras

SOURCE = r"""
#include <time.h>
#include "xla/ffi/api/c_api.h"

double step_seconds, busy_seconds;

static double now(void) {
  struct timespec t;
  clock_gettime(CLOCK_MONOTONIC, &t);
  return t.tv_sec + t.tv_nsec / 1e9;
}

extern "C" XLA_FFI_Error *step(XLA_FFI_CallFrame *call) {
  XLA_FFI_Extension_Base *extension = call->extension_start;
  if (extension && extension->type == XLA_FFI_Extension_Metadata) {
    XLA_FFI_Metadata *about = ((XLA_FFI_Metadata_Extension *)extension)->metadata;
    about->api_version.major_version = XLA_FFI_API_MAJOR;
    about->api_version.minor_version = XLA_FFI_API_MINOR;
    about->traits = 0;
    return 0;
  }
  double began = now();
  struct timespec nap = {0, (long)(step_seconds * 1e9)};
  while (nanosleep(&nap, &nap)) {}
  *(float *)((XLA_FFI_Buffer *)call->rets.rets[0])->data = 0;
  busy_seconds += now() - began;
  return 0;
}
"""


@functools.cache
def library():
    with tempfile.TemporaryDirectory() as folder:
        command = ["c++", "-shared", "-fPIC", f"-I{jax.ffi.include_dir()}", "-xc++", "-"]
        subprocess.run([*command, "-o", f"{folder}/step.so"], input=SOURCE, text=True, check=True)
        loaded = ctypes.CDLL(f"{folder}/step.so")
    jax.ffi.register_ffi_target("simulated_step", jax.ffi.pycapsule(loaded.step), platform="cpu")
    return loaded


def variable(name):
    return ctypes.c_double.in_dll(library(), name)


class Sleep(keras.layers.Layer):
    def call(self, x):
        call = jax.ffi.ffi_call("simulated_step", jax.ShapeDtypeStruct((), "float32"))
        return x + call(jax.lax.stop_gradient(x))


def slow_model(seconds, width=4):
    """Its steps keep the device busy for that long, as do those of any made before it."""
    variable("step_seconds").value = seconds
    # XLA would run a computation with next to no arithmetic in the calling thread.
    layers = [Sleep(), keras.layers.Dense(512), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((width,)), *layers])
    model.compile(keras.optimizers.SGD(0.0), "mse")
    return model


class Truth(keras.callbacks.Callback):
    """The device's own idle share, and the seconds, of each epoch."""

    def __init__(self):
        super().__init__()
        self.idle, self.seconds = [], []

    def on_epoch_begin(self, epoch=None, logs=None):
        self._began, self._busy = time.perf_counter(), variable("busy_seconds").value

    def on_epoch_end(self, epoch=None, logs=None):
        self.seconds.append(time.perf_counter() - self._began)
        self.idle.append(1 - (variable("busy_seconds").value - self._busy) / self.seconds[-1])
