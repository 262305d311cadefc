"""``init()``: turns the settings and a launcher's variables into an open Communicator."""

from __future__ import annotations

import contextlib
import functools
import json
import os
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from commlayer import bridge, patches
from commlayer.backend import Backend, Group
from commlayer.core import registry, world
from commlayer.core.communicator import Communicator
from commlayer.core.settings import Settings, load_settings
from commlayer.environment import (
    loopback_interface,
    mark_for_launcher,
    mark_leaving,
    register_torch_backend,
    unlink_mpich_segments,
)
from commlayer.errors import BackendUnavailableError, CommError, ConfigError, LaunchError, first_line
from commlayer.launch import one_world, rendezvous, script_gpu, shutdown
from commlayer.launch.addresses import LOOPBACK
from commlayer.launch.devices import device_index
from commlayer.launch.launchers import Launch
from commlayer.profile.collector import Collector
from commlayer.watch.monitor import Monitor
from commlayer.watch.watchdog import Watchdog


def init(
    backend: str | None = None,
    *,
    config: str | os.PathLike[str] | None = None,
    rank: int | None = None,
    world_size: int | None = None,
    init_method: str | None = None,
    **settings: Any,
) -> Communicator:
    """Connect this process to the job's other ranks, and initialise torch.distributed over the same backend.

    With no launcher, the world has one rank. If torch.distributed is already initialised, its ranks are used and it is
    left open. While the communicator is open, a call with the same settings returns it, as a notebook's cell needs.

    Args:
        backend: The backend's name. It overrides ``COMMLAYER_BACKEND`` and the settings file.
        config: The settings file. The default is the nearest ``commlayer.toml``.
        rank: This process's rank, if no launcher started it.
        world_size: The number of ranks, if no launcher started them.
        init_method: Where the ranks meet: ``env://``, ``tcp://HOST:PORT`` or ``file://PATH``.
        **settings: Other settings, such as ``timeout="10m"`` or ``check=True``.

    Returns:
        The communicator of all ranks, which `current` then returns too. Close it, or use it in a ``with`` block.
    """
    if world.is_open() and not world.belongs_to_torch():
        return _again(load_settings({"backend": backend, **settings}, config), rank, world_size)
    comm = open_world({"backend": backend, **settings}, config, rank, world_size, init_method)
    if not dist.is_initialized():
        _start_torch_distributed(comm, over_bridge=False)
    return comm


def _again(settings: Settings, rank: int | None, world_size: int | None) -> Communicator:
    comm = world.current()
    if comm.context.monitor.failure is not None:
        raise ConfigError(f"init() was called while {comm} is open, and that has failed. Call its close() first.")
    place = {"rank": comm.rank, "world_size": comm.world_size}
    before = comm.context.opened_with | place
    name, _, device = choose_backend(settings)
    now = _effective(settings, name, device) | {
        key: place[key] if value is None else value for key, value in (("rank", rank), ("world_size", world_size))
    }
    if changed := [key for key in before if before[key] != now.get(key)]:
        raise ConfigError(
            f"init() asks for {changed[0]} = {now.get(changed[0])!r} while {comm} is open with {before[changed[0]]!r}. "
            "Use commlayer.current(), or close it first."
        )
    if not dist.is_initialized():
        _start_torch_distributed(comm, over_bridge=False)
    return comm


def _effective(settings: Settings, name: str, device: str) -> dict[str, Any]:
    """Return the settings' values, with ``auto`` resolved, and those of the other backends left out."""
    values = {key: entry.value for key, entry in settings.entries.items() if "." not in key}
    return values | {"backend": name, "device": device, name: settings.options_of(name)}


def open_world(
    settings: Mapping[str, Any],
    config: str | os.PathLike[str] | None = None,
    rank: int | None = None,
    world_size: int | None = None,
    init_method: str | None = None,
    *,
    for_torch: bool = False,
    gpu: int | None = None,
) -> Communicator:
    """Like `init`, but leave torch.distributed alone.

    With ``for_torch``, the world closes with torch's default group. ``gpu`` is the one that the script has chosen.
    """
    chosen = load_settings(settings, config)
    launch = rendezvous.place(rank, world_size, init_method)
    return _open(chosen, launch, functools.partial(rendezvous.meet, launch, init_method), gpu, for_torch=for_torch)


def init_for_torch(original: Callable[..., None], asked: str, arguments: dict[str, Any]) -> None:
    """Carry out a redirected ``init_process_group``, which ``asked`` for one of torch's own backends."""
    # Do not redirect commlayer's own call, or a second call, which torch refuses.
    if bridge.is_registering() or dist.is_initialized():
        original(**arguments)
        return
    init_method, timeout, device_id = (arguments.get(name) for name in ("init_method", "timeout", "device_id"))
    if (index := script_gpu.index_of(device_id)) is not None and torch.cuda.is_available():
        torch.cuda.set_device(index)
    if arguments.get("store") is not None or "?" in (init_method or "") or world.is_open():
        register_torch_backend(create_torch_group)
        original(**arguments | {"backend": "commlayer", "pg_options": None, "device_id": None})
        return
    rank, size = (None if arguments.get(name, -1) == -1 else arguments[name] for name in ("rank", "world_size"))
    with script_gpu.chosen() as gpu:
        comm = open_world(
            {"timeout": timeout}, None, rank, size, init_method, for_torch=True, gpu=gpu if index is None else index
        )
        # A library's own group takes tensors on one device only. The program may pass others, so use the bridge.
        over_bridge = comm.device.type != "cpu" and asked != comm.context.adapter.torch_backend
        _start_torch_distributed(comm, over_bridge=over_bridge)
    script_gpu.check_at_first_step(comm, carries_its_calls=dist.get_backend() == bridge.NAME)


def _start_torch_distributed(comm: Communicator, *, over_bridge: bool) -> None:
    with contextlib.ExitStack() as undo:
        undo.push(comm)
        key = comm.context.monitor.begin(("init",))
        bridge.start_torch_distributed(comm, over_bridge=over_bridge)
        comm.context.monitor.end(key)
        undo.pop_all()


def create_torch_group(request: Any, _options: object) -> Any:
    """Create a group of the backend "commlayer". torch calls this."""
    return bridge.create_group(request, _open_for_torch)


def _open_for_torch(request: Any) -> Communicator:
    """Open the world that ``init_process_group("commlayer")`` asks for, with the usual settings."""
    launch = rendezvous.given_place(request.group_rank, request.group_size)
    meet = functools.partial(rendezvous.meet_at, launch, request.store)
    with script_gpu.chosen() as gpu:
        comm = _open(load_settings({"timeout": bridge.own_timeout(request)}), launch, meet, gpu, for_torch=True)
    script_gpu.check_at_first_step(comm, carries_its_calls=True)
    return comm


def _open(
    settings: Settings,
    launch: Launch,
    meet: Callable[[Settings, str], rendezvous.Meeting],
    gpu: int | None,
    *,
    for_torch: bool,
) -> Communicator:
    mark_for_launcher(one_world.STARTED)
    one_world.require_all_ranks(launch.world_size)
    name, adapter, device_type = choose_backend(settings)
    timeout = timedelta(seconds=settings["timeout"])
    register_torch_backend(create_torch_group)
    shutdown.handle_exit()
    patches.apply(patches.Trigger.INIT)
    if device_type == "cuda" and launch.local_rank is not None:
        # Set the device first: the rendezvous may start MPI, and a CUDA-aware MPI binds to the current GPU.
        torch.cuda.set_device(choose_gpu(launch.local_rank, settings, gpu))
    # Compare the settings that decide which library calls a rank makes, since each host may have its own file.
    training = settings.training(name)
    shared = {"backend": name, "check": settings["check"], **training}
    if settings["profile"] is not None:
        shared["profile"] = True
    elif settings["timeline"] is not None:
        raise ConfigError(f"timeline is set ({settings.entries['timeline'].source}), but profile is not. Set both.")
    meeting = meet(settings, ", ".join(f"{key} = {json.dumps(value)}" for key, value in shared.items()))
    one_world.note_world(meeting.world_size)
    if meeting.world_size > 1:
        patches.apply(patches.Trigger.RANKS)
    with contextlib.ExitStack() as undo:
        undo.callback(meeting.release_host)
        members, watchdog = meeting.members, None
        if members is not None:
            undo.callback((watchdog := Watchdog(members.directory, meeting.rank)).close)
        group = Group(
            rank=meeting.rank,
            ranks=tuple(range(meeting.world_size)),
            local_rank=meeting.local_rank,
            local_world_size=meeting.local_world_size,
            one_host=meeting.local_world_size == meeting.world_size,
            device=_take_device(device_type, meeting, settings, gpu),
            store=meeting.store,
            timeout=timeout,
            options=settings.options_of(name),
            name="torch" if for_torch else "world",
            address=LOOPBACK if members is None else members.address,
            interface=loopback_interface() if members is None else members.interface,
            host_ids=() if members is None else members.host_ids,
            all_on_gpus=_are_all_on_gpus(device_type, meeting),
        )
        comm = Communicator(_connect(adapter, name, group, watchdog), name, check=settings["check"], watchdog=watchdog)
        if settings["profile"] is not None:
            collector = Collector(group, name, settings["profile"], settings["timeline"])
            undo.callback(collector.close)
            comm.context.executor.timings = collector.timings
        comm.context.after_close.enter_context(undo.pop_all())
    unlink_mpich_segments()
    comm.context.settings |= training
    comm.context.key, comm.context.opened_with = meeting.key, _effective(settings, name, device_type)
    comm.context.before_close.append(lambda _: mark_leaving())
    comm.context.after_close.callback(world.set_current, None, for_torch=for_torch)
    world.set_current(comm, for_torch=for_torch)
    return comm


def choose_backend(settings: Settings) -> tuple[str, type[Backend], str]:
    """Resolve ``auto``, and return the backend's name, its adapter and the device type."""
    name, device = settings["backend"], settings["device"]
    if device == "cuda" and not torch.cuda.is_available():
        raise ConfigError(
            f'device is "cuda" ({settings.entries["device"].source}), but torch {torch.__version__} sees no GPU. '
            'Check the driver and CUDA_VISIBLE_DEVICES, or set device = "cpu".'
        )
    best = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "auto":
        name = registry.DEFAULTS[best if device == "auto" else device]
    adapter = registry.load_usable(name)
    if device == "auto":
        device = best if best in adapter.runs_on else "cpu"
    if device not in adapter.runs_on:
        raise ConfigError(
            f'Backend {name!r} does not run with device = "{device}" ({settings.entries["device"].source}). '
            f"Change either; the default backend for that device is {registry.DEFAULTS[device]!r}."
        )
    return name, adapter, device


def choose_gpu(local_rank: int, settings: Settings, scripts: int | None = None) -> torch.device:
    """``scripts`` is the GPU that the script has chosen by itself."""
    if scripts is not None and settings["devices"] is None:
        return torch.device("cuda", scripts)
    index = device_index(local_rank, torch.cuda.device_count(), settings["devices"])
    if scripts not in (None, index):
        raise ConfigError(
            f"The script has chosen GPU {scripts} for local rank {local_rank}, but the devices setting "
            f"({settings.entries['devices'].source}) gives it GPU {index}. Remove the setting, or make the two agree."
        )
    return torch.device("cuda", index)


def _are_all_on_gpus(device_type: str, meeting: rendezvous.Meeting) -> bool:
    """Ranks choose their routes by this, so all must get the same answer."""
    meeting.store.set(f"device/{meeting.rank}", device_type)
    keys = [f"device/{rank}" for rank in range(meeting.world_size)]
    return device_type == "cuda" and set(meeting.store.multi_get(keys)) == {b"cuda"}


def _take_device(device_type: str, meeting: rendezvous.Meeting, settings: Settings, gpu: int | None) -> torch.device:
    if device_type == "cpu":
        return torch.device("cpu")
    device = choose_gpu(meeting.local_rank, settings, gpu)
    # A rank that sees one GPU cannot tell whether it shares it, so compare UUIDs.
    uuid = torch.cuda.get_device_properties(device).uuid
    if gpu is None and settings["devices"] is None and meeting.store.add(f"gpu/{uuid}", 1) > 1:
        raise LaunchError(
            f"Rank {meeting.rank} would share its GPU with another rank. Start fewer ranks, or allow it with "
            f"devices = {[0] * meeting.local_world_size} on a backend that can share one; NCCL cannot."
        )
    torch.cuda.set_device(device)
    return device


def _connect(adapter: type[Backend], name: str, group: Group, watchdog: Watchdog | None) -> Backend:
    monitor = Monitor(group, name)
    if watchdog is not None:
        watchdog.watch(monitor)
    key = monitor.begin(("init",))
    try:
        connected = adapter(group)
    except CommError:
        raise
    except Exception as error:
        problem = f"init on rank {group.rank}: backend {name!r} did not connect: {first_line(error)}."
        raise adapter.classify(error)(problem) from error
    finally:
        monitor.end(key)
    if not hasattr(connected, "group"):
        raise BackendUnavailableError(f"The adapter of backend {name!r} must call super().__init__(group).")
    return connected
