"""Train a small backbone with a class-sharded margin softmax, on whichever backend the settings choose.

    commlayer run -n 2 examples/partial_fc.py
    commlayer run -n 2 examples/partial_fc.py --data faces/ --precision bfloat16 --resume checkpoints/

It trains on scikit-learn's digits, or on DIR/<identity>/<images>. A fifth of each identity is held out. Verification
pairs each held-out image with another of its identity, and with one of another identity.
"""

import argparse
import contextlib
import math
import sys
import time
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset

import commlayer
from commlayer import checkpoint, nn

try:
    from PIL import Image, ImageOps
    from sklearn.datasets import load_digits
    from tqdm import tqdm
except ModuleNotFoundError as missing:
    sys.exit(f"This example needs {missing.name}. Run: pip install scikit-learn pillow tqdm")

EMBEDDING_SIZE, MOST_PAIRS = 64, 6000
MARGINS = {
    "cosface": lambda scale: nn.CosFace(scale, margin=0.2),
    "arcface": nn.ArcFace,
    "adaface": nn.AdaFace,
    "curricularface": nn.CurricularFace,
}


class DataError(Exception):
    """A folder cannot be trained on, or resumed from."""


def digits():
    """Return a dataset of images and labels, and the labels alone."""
    data = load_digits()
    labels = torch.tensor(data.target)
    return TensorDataset(torch.tensor(data.images[:, None] * 15, dtype=torch.uint8), labels), labels


def visible(path):
    return not any(part.startswith(".") or part in ("__MACOSX", "@eaDir") for part in path.parts)


def read_image(path, size):
    """Return an image as [3, size, size] bytes, upright and cropped to its centre, or None for any other file."""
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
    """Like `digits`, for root/<identity>/<images>. Each rank first tries a share of the files."""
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
    """Return the indices to train on and to test on. An identity with one image is only trained on."""
    shuffled = torch.randperm(len(labels))
    by_label = shuffled[labels[shuffled].argsort(stable=True)].split(labels.bincount().tolist())
    parts = [own.tensor_split([max(1, len(own) * 4 // 5)]) for own in by_label]
    return torch.cat([train for train, _ in parts]), torch.cat([test for _, test in parts])


def draw_pairs(labels, held_out):
    """Return rows of three images: a held-out one, another of its identity, and one of another identity."""
    anchors = held_out[torch.randperm(len(held_out))[: MOST_PAIRS // 2]]
    order, counts = labels.argsort(stable=True), labels.bincount()
    start, count = (counts.cumsum(0) - counts)[labels[anchors]], counts[labels[anchors]]
    steps = (torch.rand(2, len(anchors), dtype=torch.float64) * torch.stack([count - 1, len(labels) - count])).long()
    same = start + (order.argsort()[anchors] - start + 1 + steps[0]) % count
    return torch.stack([anchors, order[same], order[(start + count + steps[1]) % len(labels)]], 1)


def verification_accuracy(embeddings):
    """As in LFW's protocol, each tenth of the pairs is judged by the threshold that is best for the rest."""
    cosines = torch.cosine_similarity(embeddings[:, :1], embeddings[:, 1:], dim=2)
    thresholds = torch.linspace(-1, 1, 401)[:, None]
    correct = (cosines[:, 0] > thresholds).int() + (cosines[:, 1] <= thresholds).int()
    total = 0
    for fold in correct.tensor_split(10, dim=1):
        rest = correct.sum(1) - fold.sum(1)
        best = (rest == rest.max()).nonzero()[:, 0]
        total += int(fold[best[len(best) // 2]].sum())
    return total / cosines.numel()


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


def resume(folder, state):
    """Return the state, restored if the folder has one."""
    if checkpoint.exists(folder):
        run = checkpoint.load(folder, {"run": None})["run"]
        return checkpoint.load(folder, state) if run == state["run"] else state | {"run": run}
    if (folder / "progress.pt").exists():  # As commlayer 0.1's example saved it.
        saved = torch.load(folder / "progress.pt", map_location="cpu", weights_only=True)
        if saved["run"] == state["run"]:
            state["model"].module.load_state_dict(saved["backbone"])
            state["optimizer"].load_state_dict(saved["optimizer"])
            state["head"].load(folder / f"head-{saved['epochs_done'] % 2}", state["optimizer"])
            state["sampler"].set_epoch(saved["epochs_done"])
        return state | {"run": saved["run"]}
    return state


@torch.no_grad()
def embed(backbone, dataset, rows, comm, args):
    """Return this rank's share of the rows' embeddings."""
    mine = Subset(dataset, rows.tensor_split(comm.world_size)[comm.rank].tolist())
    batches = DataLoader(mine, args.batch_size, num_workers=args.workers)
    embeddings = [backbone(images.to(comm.device) / 127.5 - 1) for images, _ in batches]
    return torch.cat([torch.empty(0, EMBEDDING_SIZE, device=comm.device), *embeddings])


def train(comm, args):
    say = tqdm.write if comm.rank == 0 else lambda _: None
    torch.manual_seed(args.seed)  # The seed is the same on all ranks, so they agree on the split.
    dataset, labels = digits() if args.data is None else image_folder(args.data, args.image_size, comm)
    train_rows, test_rows = hold_out(labels)
    classes, pairs = int(labels.max()) + 1, draw_pairs(labels, test_rows)
    say(f"{classes} classes, {len(train_rows)} images to train on, {len(test_rows)} held out")
    say(f"{comm.world_size} ranks on {comm.backend} ({comm.device.type}), in {args.precision}")

    sampler = commlayer.data.TrainSampler(train_set := Subset(dataset, train_rows.tolist()), args.seed)
    batch_size = max(min(args.batch_size, len(train_set)) // comm.world_size, 1)
    loader = DataLoader(train_set, batch_size, sampler=sampler, num_workers=args.workers, drop_last=True)
    steps_per_epoch, dtype = len(loader), getattr(torch, args.precision)

    backbone = make_backbone(len(dataset[0][0])).to(comm.device)
    model, margin = nn.DistributedDataParallel(backbone), MARGINS[args.margin](args.scale)
    types = {"compute_dtype": dtype, "dtype": getattr(torch, args.centres)}
    head = nn.PartialFC(EMBEDDING_SIZE, classes, margin, args.sample_rate, args.sample_rate < 1, **types)
    optimizer = commlayer.optim.AdamW([*model.parameters(), *head.parameters()], lr=args.lr)
    scaler = commlayer.optim.GradScaler(enabled=dtype is torch.float16)
    run = f"{len(labels)} images of {classes} classes with seed {args.seed}"  # Another split would leak test images.
    state = {"model": model, "head": head, "optimizer": optimizer, "sampler": sampler, "run": run}
    state |= {"scaler": scaler} if scaler.is_enabled() else {}
    if args.resume is not None and (saved := resume(args.resume, state)["run"]) != run:
        raise DataError(f"{args.resume} was trained on {saved}, not on {run}.")
    left = math.ceil((len(train_set) - sampler.state_dict()["position"]) / comm.world_size) // batch_size
    step, steps = (sampler.epoch + 1) * steps_per_epoch - left, args.epochs * steps_per_epoch
    if step:
        say(f"resumed after epoch {step / steps_per_epoch:.3g}")

    def verify():
        nn.average_parameters(model)  # The algorithm setting may let the replicas differ.
        embeddings = comm.all_gather(embed(backbone, dataset, pairs.flatten(), comm, args), uneven=True)
        return verification_accuracy(embeddings.view(len(pairs), 3, -1).cpu())

    start, losses = time.perf_counter(), []
    with tqdm(total=steps, initial=min(step, steps), unit="step", disable=comm.rank != 0) as progress:
        for epoch in range(step // steps_per_epoch, args.epochs):
            sampler.set_epoch(epoch)
            losses = []
            for images, targets in loader:
                optimizer.param_groups[0]["lr"] = args.lr * math.cos(math.pi * step / steps / 2) ** 2
                optimizer.zero_grad()
                with (
                    torch.autocast(comm.device.type, dtype) if dtype is not torch.float32 else contextlib.nullcontext()
                ):
                    loss = head(model(images.to(comm.device) / 127.5 - 1), targets)
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
                step, losses = step + 1, [*losses[-99:], loss.item()]
                progress.set_postfix(epoch=epoch + 1, loss=f"{loss:.4f}", top1=f"{head.accuracy:.0%}", refresh=False)
                progress.update()
                if args.resume is not None and 0 in (step % args.save_every, step % steps_per_epoch):
                    checkpoint.save(args.resume, state)
            if args.data is not None and epoch + 1 < args.epochs:
                say(f"epoch {epoch + 1}: verification accuracy {verify():.2%}")
    seconds = time.perf_counter() - start

    say(f"verification accuracy {verify():.2%} on {2 * len(pairs)} pairs")
    _, predicted = head.predict(embed(backbone, dataset, test_rows, comm, args))
    accuracy = (comm.all_gather(predicted[:, 0], uneven=True).cpu() == labels[test_rows]).double().mean()
    training = f"loss {sum(losses) / len(losses):.4f}, {seconds:.1f} s" if losses else "no epoch was left to train"
    say(f"held-out accuracy {accuracy:.2%} ({training})")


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
    parser.add_argument("--margin", choices=MARGINS, default="cosface", help="(%(default)s)")
    parser.add_argument("--scale", type=float, default=16, help="of the logits; 64 suits many classes (%(default)s)")
    parser.add_argument("--precision", choices=("float32", "bfloat16", "float16"), default="float32")
    parser.add_argument("--centres", choices=("float32", "bfloat16"), default="float32", help="the head's dtype")
    parser.add_argument("--workers", type=int, default=0, help="processes that decode a rank's images (%(default)s)")
    parser.add_argument("--resume", type=Path, metavar="DIR", help="go on from DIR if it can, and save there")
    parser.add_argument("--save-every", type=positive, default=1000, help="steps, beside each epoch (%(default)s)")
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
