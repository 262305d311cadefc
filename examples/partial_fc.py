"""Train a small backbone with a class-sharded margin softmax, on whichever backend the settings choose.

    commlayer run -n 2 examples/partial_fc.py
    commlayer run -n 2 examples/partial_fc.py --data faces/ --resume checkpoints/

It trains on scikit-learn's digits, or on DIR/<identity>/<images>. A fifth of each identity is held out.
"""

import argparse
import math
import os
import sys
import time
from pathlib import Path

import numpy as np
import torch

import commlayer
from commlayer import nn

try:
    from PIL import Image, ImageOps
    from sklearn.datasets import load_digits
    from tqdm import tqdm
except ModuleNotFoundError as missing:
    sys.exit(f"This example needs {missing.name}. Run: pip install scikit-learn pillow tqdm")

EMBEDDING_SIZE = 64


class DataError(Exception):
    """A folder cannot be trained on, or resumed from."""


def digits():
    data = load_digits()
    return torch.tensor(data.images[:, None] * 15, dtype=torch.uint8), torch.tensor(data.target)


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


def image_folder(root, size, comm):
    """Each rank decodes a share of the files, and all end up with every image."""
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
    images, readable = np.zeros((len(share), 3, size, size), np.uint8), np.zeros(len(share), bool)
    for row, index in enumerate(share):
        if (image := read_image(files[index][0], size)) is not None:
            images[row], readable[row] = image, True
    images, readable = comm.all_gather(images[readable], uneven=True), comm.all_gather(readable, uneven=True)

    skipped = [str(path.relative_to(root)) for (path, _), ok in zip(files, readable, strict=True) if not ok]
    if skipped and comm.rank == 0:
        print(f"Skipped {len(skipped)} files that are not readable images: {', '.join(skipped[:5])}", file=sys.stderr)
    found, labels = np.unique(np.array([label for _, label in files], np.int64)[readable], return_inverse=True)
    if len(found) < 2:
        raise DataError(f"{root} needs two or more folders of images, one for each identity, but has {len(found)}.")
    if len(found) == len(labels):
        raise DataError(f"Every identity in {root} has a single image, so none can be held out.")
    return torch.from_numpy(images), torch.from_numpy(labels)


def hold_out(labels):
    """Give the indices to train on and to test on. An identity with one image is only trained on."""
    shuffled = torch.randperm(len(labels))
    by_label = shuffled[labels[shuffled].argsort(stable=True)].split(labels.bincount().tolist())
    parts = [own.tensor_split([max(1, len(own) * 4 // 5)]) for own in by_label]
    return torch.cat([train for train, _ in parts]), torch.cat([test for _, test in parts])


def make_backbone(channels):
    def block(inputs, outputs, stride):
        convolution = torch.nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        return [convolution, torch.nn.GroupNorm(4, outputs), torch.nn.ReLU()]

    return torch.nn.Sequential(
        *block(channels, 16, 1),
        *block(16, 32, 2),
        *block(32, 64, 1),
        torch.nn.AdaptiveAvgPool2d(4),
        torch.nn.Flatten(),
        torch.nn.Linear(64 * 16, EMBEDDING_SIZE),
    )


def save(folder, epochs_done, run, backbone, head, optimizer, comm):
    """The head takes turns between two folders, so the one that progress.pt belongs to outlasts a crash."""
    head.save(folder / f"head-{epochs_done % 2}", optimizer)
    if comm.rank == 0:
        states = {"backbone": backbone.state_dict(), "optimizer": optimizer.state_dict(), "rng": torch.get_rng_state()}
        with (folder / "progress.new").open("wb") as file:
            torch.save({"epochs_done": epochs_done, "run": run, **states}, file)
            file.flush()
            os.fsync(file)
        (folder / "progress.new").replace(folder / "progress.pt")


def resume(folder, run, backbone, head, optimizer):
    """Give the number of epochs that are done."""
    if folder is None or not (folder / "progress.pt").exists():
        return 0
    try:
        saved = torch.load(folder / "progress.pt", map_location="cpu", weights_only=True)
    except Exception as error:  # torch.load raises many kinds.
        raise DataError(f"{folder / 'progress.pt'} cannot be read ({type(error).__name__}).") from None
    if saved["run"] != run:
        raise DataError(f"{folder} was trained on {saved['run']}, not on {run}.")
    backbone.load_state_dict(saved["backbone"])
    optimizer.load_state_dict(saved["optimizer"])
    head.load(folder / f"head-{saved['epochs_done'] % 2}", optimizer)  # Replaces rank 0's rows with each rank's own.
    torch.set_rng_state(saved["rng"])
    return saved["epochs_done"]


def train(comm, args):
    torch.manual_seed(args.seed)  # Alike on all ranks, so they agree on the split and on each global batch.
    images, labels = digits() if args.data is None else image_folder(args.data, args.image_size, comm)
    train_rows, test_rows = hold_out(labels)
    classes = int(labels.max()) + 1
    if comm.rank == 0:
        print(f"{classes} classes, {len(train_rows)} images to train on, {len(test_rows)} held out")
        print(f"{comm.world_size} ranks on {comm.backend} ({comm.device.type})")

    def my_batches(rows):
        for batch in rows.split(args.batch_size):
            mine = batch.tensor_split(comm.world_size)[comm.rank]
            yield images[mine].to(comm.device) / 127.5 - 1, labels[mine].to(comm.device)

    backbone = make_backbone(images.shape[1]).to(comm.device)
    model = nn.DistributedDataParallel(backbone)
    margin = nn.CosFace(scale=16, margin=0.2)
    head = nn.PartialFC(EMBEDDING_SIZE, classes, margin, args.sample_rate, sparse=args.sample_rate < 1)
    optimizer = commlayer.optim.AdamW([*model.parameters(), *head.parameters()], lr=args.lr)
    run = f"{len(labels)} images of {classes} classes with seed {args.seed}"  # Another split would leak test images.
    epochs_done = resume(args.resume, run, backbone, head, optimizer)
    optimizer.param_groups[0]["initial_lr"] = args.lr  # The flag, and not the saved rate.
    if epochs_done and comm.rank == 0:
        print(f"resumed after epoch {epochs_done}")
    steps, steps_done = (epochs * math.ceil(len(train_rows) / args.batch_size) for epochs in (args.epochs, epochs_done))
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda n: math.cos(math.pi * (steps_done + n) / steps / 2) ** 2
    )

    start, losses = time.perf_counter(), []
    with tqdm(total=steps, initial=min(steps_done, steps), unit="step", disable=comm.rank != 0) as progress:
        for epoch in range(epochs_done, args.epochs):
            losses = []
            for inputs, targets in my_batches(train_rows[torch.randperm(len(train_rows))]):
                optimizer.zero_grad()
                loss = head(model(inputs), targets)
                loss.backward()
                optimizer.step()
                schedule.step()
                losses.append(loss.item())
                progress.set_postfix(epoch=epoch + 1, loss=f"{losses[-1]:.4f}", refresh=False)
                progress.update()
            if args.resume is not None:
                save(args.resume, epoch + 1, run, backbone, head, optimizer, comm)
    seconds = time.perf_counter() - start

    correct = torch.zeros((), device=comm.device)
    with torch.no_grad():
        for inputs, targets in my_batches(test_rows):
            _, predicted = head.predict(backbone(inputs))
            correct += (predicted[:, 0] == targets).sum()
    accuracy = comm.all_reduce(correct).item() / len(test_rows)
    if comm.rank == 0:
        training = f"loss {np.mean(losses):.4f}, {seconds:.1f} s" if losses else "no epoch was left to train"
        print(f"held-out accuracy {accuracy:.2%} ({training})")


def positive(text):
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse_arguments(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, metavar="DIR", help="a folder with one folder of images for each identity")
    parser.add_argument("--image-size", type=positive, default=32, help="pixels a side, for --data (%(default)s)")
    parser.add_argument("--epochs", type=positive, default=15, help="passes over the data (%(default)s)")
    parser.add_argument("--batch-size", type=positive, default=64, help="over all ranks (%(default)s)")
    parser.add_argument("--lr", type=float, default=0.002, help="AdamW's first learning rate (%(default)s)")
    parser.add_argument("--sample-rate", type=float, default=1.0, help="share of the classes in a step (%(default)s)")
    parser.add_argument(
        "--resume", type=Path, metavar="DIR", help="go on from DIR if it can, and save each epoch there"
    )
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args(argv)


def main():
    args = parse_arguments()
    with commlayer.init() as comm:
        try:
            train(comm, args)
        except (DataError, commlayer.CheckpointError) as error:
            if comm.rank == 0:
                print(f"error: {error}", file=sys.stderr)
            comm.barrier()
            sys.exit(2)


if __name__ == "__main__":
    main()
