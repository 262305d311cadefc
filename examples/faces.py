"""The images for partial_fc.py, and the pairs on which it measures verification."""

import sys

import numpy as np
import torch
from torch.utils.data import Dataset, TensorDataset

try:
    from PIL import Image, ImageOps
    from sklearn.datasets import load_digits
    from tqdm import tqdm
except ModuleNotFoundError as missing:
    sys.exit(f"This example needs {missing.name}. Run: pip install scikit-learn pillow tqdm")

MOST_PAIRS = 6000


class DataError(Exception):
    """A folder cannot be trained on, or resumed from."""


def digits():
    """Give a dataset of images and labels, and the labels alone."""
    data = load_digits()
    labels = torch.tensor(data.target)
    return TensorDataset(torch.tensor(data.images[:, None] * 15, dtype=torch.uint8), labels), labels


def visible(path):
    return not any(part.startswith(".") or part in ("__MACOSX", "@eaDir") for part in path.parts)


def read_image(path, size):
    """Give an image as [3, size, size] bytes, upright and cropped to its centre, or None for any other file."""
    try:
        with Image.open(path) as image:
            image.draft("RGB", (size, size))  # Decodes a large JPEG at a fraction of its size.
            image = ImageOps.exif_transpose(image)
            if image.mode.startswith(("I", "F")):  # convert() would clip 16-bit and floating-point pixels.
                pixels = np.nan_to_num(np.asarray(image, dtype=np.float32))
                image = Image.fromarray(((pixels - pixels.min()) * 255 / (np.ptp(pixels) or 1)).astype(np.uint8))
            image = image.convert("RGBA")
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
            return np.array(ImageOps.fit(image, (size, size))).transpose(2, 0, 1)
    except Exception:  # Pillow's decoders raise many kinds.
        return None


class ImageFiles(Dataset):
    """Decodes an image when it is asked for, so the data need not fit in memory."""

    def __init__(self, paths, labels, size):
        self.paths, self.labels, self.size = paths, labels, size

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        if (image := read_image(self.paths[index], self.size)) is None:
            raise DataError(f"{self.paths[index]} can no longer be read.")
        return torch.from_numpy(image), self.labels[index]


def image_folder(root, size, comm):
    """As `digits`, for root/<identity>/<images>. Each rank first tries a share of the files."""
    if not root.is_dir():
        raise DataError(f"{root} is not a folder.")
    identities = sorted(path for path in root.iterdir() if path.is_dir() and visible(path.relative_to(root)))
    for folder in identities:
        if folder.name.lower() == "train" and not any(read_image(path, 1) is not None for path in folder.glob("*.*")):
            raise DataError(f"{root} holds splits, not identities. Pass --data {folder}")
    files = [
        (path, label)
        for label, folder in enumerate(identities)
        for path in sorted(folder.rglob("*"))
        if path.is_file() and visible(path.relative_to(root))
    ]
    share = np.array_split(np.arange(len(files)), comm.world_size)[comm.rank]
    share = tqdm(share, "checking images", delay=2, disable=comm.rank != 0)
    readable = np.array([read_image(files[index][0], size) is not None for index in share], bool)
    readable = comm.all_gather(readable, uneven=True)

    skipped = [str(path.relative_to(root)) for (path, _), ok in zip(files, readable, strict=True) if not ok]
    if skipped and comm.rank == 0:
        print(f"Skipped {len(skipped)} files that are not readable images: {', '.join(skipped[:5])}", file=sys.stderr)
    found, labels = np.unique(np.array([label for _, label in files], np.int64)[readable], return_inverse=True)
    if len(found) < 2:
        raise DataError(f"{root} needs two or more folders of images, one for each identity, but has {len(found)}.")
    if len(found) == len(labels):
        raise DataError(f"Every identity in {root} has a single image, so none can be held out.")
    paths, labels = [str(path) for (path, _), ok in zip(files, readable, strict=True) if ok], torch.from_numpy(labels)
    return ImageFiles(paths, labels, size), labels


def hold_out(labels):
    """Give the indices to train on and to test on. An identity with one image is only trained on."""
    shuffled = torch.randperm(len(labels))
    by_label = shuffled[labels[shuffled].argsort(stable=True)].split(labels.bincount().tolist())
    parts = [own.tensor_split([max(1, len(own) * 4 // 5)]) for own in by_label]
    return torch.cat([train for train, _ in parts]), torch.cat([test for _, test in parts])


def pairs(labels, held_out):
    """Give rows of three images: a held-out one, another of its identity, and one of another identity."""
    anchors = held_out[torch.randperm(len(held_out))[: MOST_PAIRS // 2]]
    order, counts = labels.argsort(stable=True), labels.bincount()
    start, count = (counts.cumsum(0) - counts)[labels[anchors]], counts[labels[anchors]]
    steps = (torch.rand(2, len(anchors), dtype=torch.float64) * torch.stack([count - 1, len(labels) - count])).long()
    same = start + (order.argsort()[anchors] - start + 1 + steps[0]) % count
    return torch.stack([anchors, order[same], order[(start + count + steps[1]) % len(labels)]], 1)


def verification_accuracy(embeddings):
    """Take the embeddings of `pairs`. As in LFW's protocol, each tenth is judged by the best threshold for the rest."""
    cosines = torch.cosine_similarity(embeddings[:, :1], embeddings[:, 1:], dim=2)
    thresholds = torch.linspace(-1, 1, 401)[:, None]
    correct = (cosines[:, 0] > thresholds).int() + (cosines[:, 1] <= thresholds).int()
    total = 0
    for fold in correct.tensor_split(10, dim=1):
        rest = correct.sum(1) - fold.sum(1)
        best = (rest == rest.max()).nonzero()[:, 0]
        total += int(fold[best[len(best) // 2]].sum())
    return total / cosines.numel()
