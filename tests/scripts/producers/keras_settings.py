"""Changes Keras's settings, and prints them as a process and a thread see them."""

import keras

import keras_sharedfeed as sf

keras.config.set_image_data_format("channels_first")
keras.config.set_floatx("float64")
keras.config.set_epsilon(0.5)
keras.config.set_dtype_policy("mixed_float16")


def settings(sample):
    import late

    config = late.keras.config
    policy = config.dtype_policy().name
    return f"{late.AT_IMPORT} {config.floatx()} {config.epsilon()} {policy}"


for executor in ("processes", "threads"):
    data = sf.SharedQueueDataset([0], 1, transform=settings, workers=1, executor=executor)
    print(*next(iter(data)))
