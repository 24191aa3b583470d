"""Cross-validation in which only the training folds are augmented."""

import digits
import numpy as np
from sklearn.model_selection import StratifiedKFold

import keras_sharedfeed as sf


def smudge(sample, rng):
    image, label = sample
    return image + rng.normal(0, 0.1, image.shape).astype("float32"), label


(images, labels), _ = digits.load()
everything = sf.SharedQueueDataset((images, labels), batch_size=32)

scores = []
for fold, (trained, held) in enumerate(StratifiedKFold(3).split(images, labels), start=1):
    train = everything.subset(trained).replace(transform=smudge, name=f"fold_{fold}")
    with train, everything.subset(held) as validation:
        model = digits.build_model()
        model.fit(train, epochs=10, callbacks=[sf.FeedMonitor("logs", verbose=0)], verbose=0)
        _, accuracy = model.evaluate(validation, verbose=0)
    scores.append(accuracy)
    print(f"Fold {fold}, accuracy: {accuracy:.1%}")
print(f"Mean accuracy: {np.mean(scores):.1%}")
