"""Data-parallel training over several processes, on JAX or on torch.

    KERAS_BACKEND=jax torchrun --nproc-per-node 2 examples/ranks.py
    KERAS_BACKEND=torch torchrun --nproc-per-node 2 examples/ranks.py

Any launcher will do that sets RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT.
"""

import os

import digits
import keras

import keras_sharedfeed as sf

if keras.backend.backend() == "jax":
    import jax

    # torchrun listens on MASTER_PORT itself.
    next_port = f"{os.environ['MASTER_ADDR']}:{int(os.environ['MASTER_PORT']) + 1}"
    jax.distributed.initialize(
        os.environ.get("JAX_COORDINATOR_ADDRESS", next_port),
        num_processes=int(os.environ["WORLD_SIZE"]),
        process_id=int(os.environ["RANK"]),
        local_device_ids=int(os.environ.get("LOCAL_RANK", 0)),
        cluster_detection_method="deactivate",
    )
else:
    keras.distribution.initialize()
keras.distribution.set_distribution(keras.distribution.DataParallel())

# From here on it is the script of one process. Each rank takes its part of each batch.
model = digits.build_model()
train, test = (sf.SharedQueueDataset(part, batch_size=64) for part in digits.load())
model.fit(train, epochs=15, callbacks=[sf.FeedMonitor("logs")], verbose=2)
print(f"Test accuracy: {model.evaluate(test, verbose=0)[1]:.1%}")
