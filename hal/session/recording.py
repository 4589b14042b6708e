"""`record_dir`: a bounded random sample of a model's inputs, and what tuning it later needs.

Each request draws a random key, which starts the name of its file, and a folder keeps the lowest
keys (bottom-k sampling). So processes and runs share one uniform sample with no lock. Files are
written as requests finish, so nothing is left to do at exit.
"""

import contextlib
import functools
import json
import os
import random
import re
import shutil
import time
import typing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from hal.config import registry
from hal.config.context import Context
from hal.config.fields import SCHEDULING_FIELDS
from hal.errors import ContextError, Error, InputError
from hal.model import Model
from hal.session.plan import Plan
from hal.session.verification import digest_inputs
from hal.storage import files, npz
from hal.tensors import Feeds

MANIFEST = "recording.json"
MAX_SAMPLES = 512
MAX_BYTES = 256 << 20
# Large inputs may take more than MAX_BYTES, since a budget can't be judged on fewer than these.
FEWEST_SAMPLES, MAX_BYTES_OF_FEWEST = 12, 1 << 30
MAX_COPIED_MODEL = 512 << 20

_FORMAT = 1
_SAMPLE = re.compile(r"([0-9a-f]{8})-([0-9a-f]{16})\.npz")
_KEYS = 1 << 32
_ALWAYS_WRITTEN = 48
_LEAST_RESERVOIR = 8
_TIME_SHARE, _SECONDS_PER_REQUEST = 0.005, 5e-5  # Writing may take whichever is more.
_KEPT_AT_ANY_RATE = 200
_WRITES_PER_PRUNING = 16
_FIELDS = (
    *("threads", "bind_mode", "devices", "vendor", "allocator", *SCHEDULING_FIELDS),
    *("fallback", "force_unsupported", "tuning_goal"),
)


def _bearing_on_speed(context: Context) -> dict[str, Any]:
    """Options that hold text are left out, since they could name a library or a place to write."""
    fields = {name: value for name, value in context.given().items() if name in _FIELDS}
    for backend, options in context.options.items():
        declared = registry.plugin(backend).backend.options.model_fields
        for name, value in options.items():
            choice = typing.get_origin(declared[name].annotation) is typing.Literal
            if choice or isinstance(value, int | float):
                fields.setdefault("options", {}).setdefault(backend, {})[name] = value
    return fields


@dataclass(frozen=True)
class Recording:
    """One model's folder."""

    folder: Path
    model: Path
    identity: str
    backend: str | None
    """The one that the application named, if it did."""
    context: Context
    """The application's options that bear on speed."""
    file_mode: int
    """That of the application's own model."""

    @classmethod
    def read(cls, folder: Path) -> Self:
        try:
            fields = json.loads((folder / MANIFEST).read_bytes())
            if fields["format"] != _FORMAT:
                raise ValueError("it is from a later hal: upgrade hal")
            context = Context(**_bearing_on_speed(Context(**fields["context"])))
            backend = fields["backend"] and str(fields["backend"])
            mode = fields.get("file_mode", 0) & 0o666 | 0o600
            return cls(folder, folder / fields["model"], fields["identity"], backend, context, mode)
        except (OSError, ValueError, LookupError, TypeError, RecursionError, Error) as error:
            raise ContextError(f"can't read {folder / MANIFEST}: {error}") from None


def model_folders(root: Path) -> list[Path]:
    """Those in a `record_dir`, or `root` if it is one itself."""
    return [path.parent for path in [*root.glob(MANIFEST), *sorted(root.glob(f"*/{MANIFEST}"))]]


def folder_for(root: Path, model: Model, name: str | None = None) -> Path:
    """A model has one folder, under whichever name it was first loaded."""
    suffix = f"-{model.identity[:12]}"
    stem = model.origin.stem if model.origin else name or "model"
    stem = re.sub(r"[^\w-]", "_", stem, flags=re.ASCII)[:60]
    return min(root.glob(f"*{suffix}"), default=root / f"{stem}{suffix}")


def _keep_model(model: Model, folder: Path) -> str:
    """Gives the path to the model. A copy outlasts a temporary file, or an upgrade."""
    if model.origin and model.size > MAX_COPIED_MODEL:
        return str(model.origin)
    name = f"model/{model.origin.name if model.origin else f'model.{model.format}'}"
    sources = {f"model/{location}": path for location, path in model.external_files.items()}
    for target in (*sources, name):
        if not (folder / target).exists():
            files.make_private_folder((folder / target).parent)
            with files.replacing(folder / target, mode=0o600) as copy:
                if target == name:
                    copy.write(model.read())
                    continue
                with sources[target].open("rb") as source:
                    shutil.copyfileobj(source, copy)
    return name


def _start(plan: Plan, root: Path) -> Path:
    folder = folder_for(root, plan.model, plan.context.name)
    files.make_private_folder(folder)
    manifest = {
        "format": _FORMAT,
        "model": _keep_model(plan.model, folder),
        "identity": plan.model.identity,
        "file_mode": plan.model.file_mode,
        "backend": plan.asked_backend,
        "context": _bearing_on_speed(plan.asked_context or plan.context),
    }
    with files.replacing(folder / MANIFEST, mode=0o600) as file:
        file.write(json.dumps(manifest, indent=2).encode())
    return folder


class Recorder:
    """It takes no lock: a race between threads costs at most a count, or one file too many."""

    def __init__(self, plan: Plan, root: Path) -> None:
        # Neither the application's seed nor a fork affects this generator, and it affects neither.
        self._random = random.SystemRandom()
        self._highest_key = _KEYS
        self._digests: set[str] = set()
        self._requests = self._writes = self._unpruned = 0
        self._began = self._seconds_writing = 0.0
        try:
            self._folder = _start(plan, root)
            self._prune(_KEYS)
        except OSError as error:
            raise ContextError(f"can't write to record_dir {root}: {error.strerror}") from None

    def add(self, feeds: Feeds) -> str:
        """If this request made recording stop, it gives the cause."""
        now, key = time.perf_counter(), self._random.getrandbits(32)
        self._began = self._began or now
        self._requests += 1
        affordable = _KEYS * self._rate(now)
        if key >= min(self._highest_key, affordable):
            return ""
        try:
            self._write(key, feeds)
            if self._unpruned >= _WRITES_PER_PRUNING:
                self._prune(affordable)
        except (OSError, InputError) as error:  # The application matters more than its recording.
            self._highest_key = 0
            return f"recording into {self._folder} has stopped: {error}"
        self._writes += 1
        self._seconds_writing += time.perf_counter() - now
        return ""

    def _rate(self, now: float) -> float:
        """The share of requests that there is time to write."""
        if self._requests <= _ALWAYS_WRITTEN or not self._seconds_writing:
            return 1
        allowed = max(_SECONDS_PER_REQUEST, _TIME_SHARE * (now - self._began) / self._requests)
        rate = allowed * self._writes / self._seconds_writing
        return max(rate, _LEAST_RESERVOIR / self._requests)

    def _write(self, key: int, feeds: Feeds) -> None:
        size = sum(getattr(value, "nbytes", 0) for value in feeds.values())
        digest = digest_inputs([feeds[name] for name in sorted(feeds)])[:16]
        if digest in self._digests or size > MAX_BYTES_OF_FEWEST:
            return
        self._digests.add(digest)
        self._unpruned += max(1, size >> 16)
        # Not files.replacing, whose fsync takes longer than many models do.
        partial = self._folder / f".sample.{os.urandom(6).hex()}.partial"
        try:
            with open(partial, "xb", opener=functools.partial(os.open, mode=0o600)) as file:
                npz.write_to(file, feeds)
            partial.replace(self._folder / f"{key:08x}-{digest}.npz")
        except BaseException:
            partial.unlink(missing_ok=True)
            raise

    def _prune(self, affordable: float) -> None:
        """Remove repeats, and the highest keys until the folder is within its limits.

        Keys over `affordable` go too once there are plenty, or early requests would have more than
        their share.
        """
        self._unpruned, kept, total = 0, set[str](), 0
        for found in filter(None, map(_SAMPLE.fullmatch, sorted(os.listdir(self._folder)))):
            path, key, digest = f"{self._folder}/{found[0]}", int(found[1], 16), found[2]
            with contextlib.suppress(FileNotFoundError):  # Another process is pruning too.
                total += 0 if digest in kept else os.stat(path).st_size
                room = MAX_BYTES if len(kept) >= FEWEST_SAMPLES else MAX_BYTES_OF_FEWEST
                full = total > room or len(kept) >= MAX_SAMPLES - _WRITES_PER_PRUNING
                if full:
                    self._highest_key = min(self._highest_key, key)
                if full or digest in kept or (len(kept) >= _KEPT_AT_ANY_RATE and key > affordable):
                    os.unlink(path)
                else:
                    kept.add(digest)
        self._digests = kept
