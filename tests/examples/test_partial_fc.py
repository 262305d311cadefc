import importlib.util
import os
import re
import signal
import sys

import numpy as np
import pytest
from PIL import Image

from tests.support.programs import ROOT, eventually, launcher, run, started, succeeds

pytestmark = pytest.mark.slow

EXAMPLE = ROOT / "examples" / "partial_fc.py"
#: Five epochs reach the accuracy of the usual fifteen.
SHORT = ("--epochs", 5)


@pytest.mark.parametrize("name", ["partial_fc.py", "handwritten_loss.py"])
def test_it_names_no_backend(name):
    code = EXAMPLE.with_name(name).read_text().split('"""', 2)[2]
    assert not re.search("gloo|nccl|mpi|horovod|bagua", code, re.IGNORECASE)


@pytest.fixture(scope="module")
def rows():
    """The demo's loss, accuracy and hand-written loss, by backend."""
    table = succeeds(sys.executable, ROOT / "examples" / "demo.py", *SHORT, deadline=280).stdout
    return {
        name: figures for name, *figures in re.findall(r"^(\w+) +([\d.]+) +([\d.]+)% .* ([\d.]+)$", table, re.MULTILINE)
    }


def test_the_demo_reaches_95_percent_with_one_loss_on_every_backend(rows):
    assert set(rows) >= {"gloo", "mpi", "shm", *(["horovod"] if importlib.util.find_spec("horovod") else [])}
    for loss, accuracy, by_hand in rows.values():
        assert by_hand == rows["gloo"][2]
        assert float(accuracy) >= 95
        assert float(loss) == pytest.approx(float(rows["gloo"][0]), abs=2e-4)


@pytest.mark.matrix
def test_stopped_on_three_ranks_it_resumes_on_two_as_if_unbroken(tmp_path):
    def loss(done):
        return float(re.search(r"\(loss ([\d.]+)", done.stdout)[1])

    options = [EXAMPLE, "--epochs", 5, "--batch-size", 60, "--resume", tmp_path, "--save-every", 7]
    with started(*launcher("run", 3), *options) as process:
        assert eventually((tmp_path / "manifest.json").exists, 120)
        os.kill(process.pid, signal.SIGTERM)
        process.communicate(timeout=60)
    resumed = succeeds(*launcher("run", 2), *options)
    assert re.search("resumed after epoch [0-3]", resumed.stdout)
    assert loss(resumed) == pytest.approx(loss(succeeds(*launcher("run", 3), *options[:5])), abs=2e-4)
    assert "with seed 0, not on" in run(sys.executable, *options, "--seed", 1).stderr


def stripes(identity, size, rng):
    y, x = np.mgrid[: size[1], : size[0]] / min(size)
    wave = np.sin(12 * [x, y, x + y][identity] + rng.uniform(0, 0.5))
    return Image.fromarray((127 + 100 * wave + rng.normal(0, 8, wave.shape)).clip(0, 255).astype(np.uint8))


def save_sideways(image, path):
    exif = Image.Exif()
    exif[0x0112] = 6  # To be shown after a quarter turn clockwise, as phones save.
    image.rotate(90, expand=True).save(path, exif=exif)


SAVERS = {
    "grey.png": lambda image, path: image.save(path),
    "colour.JPG": lambda image, path: image.convert("RGB").save(path),
    "print.jpeg": lambda image, path: image.convert("CMYK").save(path),
    "alpha.png": lambda image, path: image.convert("RGBA").save(path),
    "palette.gif": lambda image, path: image.convert("P").save(path),
    "deep.tiff": lambda image, path: Image.fromarray(np.asarray(image).astype(np.uint16) * 200).save(path),
    "web.webp": lambda image, path: image.save(path),
    "clip/old.bmp": lambda image, path: image.save(path),
    "lab.pgm": lambda image, path: image.save(path),
    "phone.jpg": save_sideways,
}


@pytest.mark.parametrize(
    "flags", [[], ["--precision", "bfloat16", "--margin", "adaface", "--workers", 1, "--epochs", 6]]
)
def test_a_folder_as_people_keep_it(tmp_path, flags):
    rng = np.random.default_rng(0)
    for identity, name in enumerate(["Zoë 1", "0002", "c"]):
        (tmp_path / name / "clip").mkdir(parents=True)
        for file, save in SAVERS.items():
            side = int(rng.integers(24, 200))
            save(stripes(identity, (side, side + 2), rng), tmp_path / name / file)
        for stray in (".DS_Store", "._grey.png", "Thumbs.db"):
            (tmp_path / name / stray).write_bytes(b"\0\1")
    (tmp_path / "c" / "cut.png").write_bytes((tmp_path / "c" / "grey.png").read_bytes()[:200])
    (tmp_path / "README.txt").write_text("faces")
    for folder in ("empty", ".thumbnails", "single"):
        (tmp_path / folder).mkdir()
    for folder in (".thumbnails", "single"):
        Image.new("L", (1, 1)).save(tmp_path / folder / "only.png")

    done = succeeds(*launcher("run", 3), EXAMPLE, "--data", tmp_path, "--batch-size", 8, "--image-size", 16, *flags)
    assert "4 classes, 25 images to train on, 6 held out" in done.stdout
    assert "verification accuracy 100.00% on 12 pairs" in done.stdout
    assert "Skipped 4 files" in done.stderr
    assert done.stdout.splitlines()[-1].startswith("held-out accuracy 100.00%")


@pytest.mark.parametrize(
    ("files", "message"),
    [(["a.png", "b.png"], "one for each identity"), (["train/a/1.png", "test/a/1.png"], "holds splits")],
)
def test_a_folder_in_another_shape_gets_one_message(tmp_path, files, message):
    for file in files:
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4)).save(tmp_path / file)
    done = run(sys.executable, EXAMPLE, "--data", tmp_path)
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)
    assert message in done.stderr


def test_bfloat16_centres_reach_the_accuracy_of_float32(rows):
    done = succeeds(*launcher("run"), "--backend", "shm", EXAMPLE, *SHORT, "--centres", "bfloat16")
    accuracy = float(re.search(r"held-out accuracy ([\d.]+)", done.stdout)[1])
    assert accuracy >= float(rows["shm"][1]) - 1  # A point is four images.
