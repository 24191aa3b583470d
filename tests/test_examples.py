"""The examples run as a user would run them."""

import functools
import gzip
import re

import numpy as np
import pytest
from clusters import SHAREDFEED, run_cluster
from support import PIPES, ROOT, environment, finish, library, median, python, scalars

EXAMPLES = ROOT / "examples"
pytestmark = pytest.mark.slow


def run_example(folder, name, *args, **env):
    options = {"cwd": folder, "env": environment(**env), **PIPES}
    return finish(python([EXAMPLES / name, *args], forked=True, **options))[0]


def accuracies(output):
    return [float(number) for number in re.findall(r"[aA]ccuracy:? (\d+\.\d)%", output)]


def test_quickstart(tmp_path):
    output = run_example(tmp_path, "quickstart.py")
    assert len(accuracies(output)) == 2
    assert min(accuracies(output)) >= 95
    assert "tensorboard --logdir logs" in output
    starved, fed = (scalars(tmp_path / "logs/feed" / run) for run in ("starved", "well_fed"))
    assert median(starved["queue/batches"]) < median(fed["queue/batches"])


def test_fashion_mnist_reads_idx_files_plain_or_gzipped(tmp_path):
    labels = np.arange(512, dtype="uint8") % 2
    images = np.broadcast_to(255 * labels[:, None, None], (512, 28, 28))
    for part, suffix, pack in [("train", ".gz", gzip.compress), ("t10k", "", bytes)]:
        for kind, array in [("images-idx3", images), ("labels-idx1", labels)]:
            head = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            (tmp_path / f"{part}-{kind}-ubyte{suffix}").write_bytes(pack(head + array.tobytes()))
    assert accuracies(run_example(tmp_path, "fashion_mnist.py", ".", "--epochs=12")) == [100]


def test_image_classifier(tmp_path):
    from PIL import Image
    from sklearn.datasets import load_digits

    digits = load_digits()
    for number, (image, digit) in enumerate(zip(digits.images, digits.target, strict=True)):
        (folder := tmp_path / f"digits/{digit}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.uint8(15 * image)).save(folder / f"{number}.png")
    assert accuracies(run_example(tmp_path, "image_classifier.py", "digits"))[-1] >= 88


def launch(folder, script):
    command = [*SHAREDFEED, "launch", "--workers=2", script]
    return finish(python(command, cwd=folder, **PIPES))[0]


@pytest.mark.parametrize(
    ("name", "run"),
    [
        ("multi_worker.py", launch),
        ("parameter_server.py", functools.partial(run_cluster, chief=1, worker=2, ps=1)),
        ("queue_on_ps.py", functools.partial(run_cluster, chief=1, worker=2, ps=1)),
    ],
    ids=["multi_worker", "parameter_server", "queue_on_ps"],
)
def test_cluster_examples(tmp_path, name, run):
    output = run(tmp_path, EXAMPLES / name)
    assert min(accuracies(output)) >= 95
    assert {run.name for run in (tmp_path / "logs/feed/train").iterdir()} == {
        "worker_0",
        "worker_1",
    }


def test_self_play_learns_nim(tmp_path):
    assert "Losing positions: [0, 4, 8, 12]" in run_example(tmp_path, "self_play.py")


def test_tabular(tmp_path):
    assert accuracies(run_example(tmp_path, "tabular.py"))[0] >= 95


def test_k_fold(tmp_path):
    *folds, mean = accuracies(run_example(tmp_path, "k_fold.py"))
    assert (len(folds), mean >= 93) == (3, True)


def test_text_classifier_on_a_local_dataset_and_vocabulary(tmp_path, hide):
    hide("torch")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "very", "bad", "good"]
    vocabulary = {word: number for number, word in enumerate(words)}
    library("transformers").BertTokenizer(vocabulary).save_pretrained(tmp_path / "tokenizer")
    rows = [f"{'very ' * (n % 19)}{words[6 + n % 2]},{n % 2}" for n in range(3000)]
    (tmp_path / "reviews").mkdir()
    for split in ("train", "test"):
        (tmp_path / f"reviews/{split}.csv").write_text("\n".join(["text,label", *rows]))
    arguments = "text_classifier.py", "--dataset=reviews", "--tokenizer=tokenizer"
    output = run_example(tmp_path, *arguments, HF_HUB_OFFLINE="1", HF_HOME=str(tmp_path / "home"))
    assert accuracies(output) == [100]
