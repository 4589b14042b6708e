"""The inputs in a folder, found without holding their names, and what their outputs are called."""

import os
import random
import stat
from collections.abc import Iterator
from pathlib import Path

from hal.errors import ContextError, InputError
from hal.storage import npz

MAX_DEPTH = 100
_DUMPED_INPUTS, _DUMPED_OUTPUTS = ".inputs.npz", ".outputs.npz"


def _is_numpy(name: str) -> bool:
    return name[-4:].lower() in (".npz", ".npy")


class InputFolder:
    """Inputs go by their names, which are paths from the folder."""

    def __init__(self, folder: Path, output: Path, sample_size: int) -> None:
        """Walks the folder once, to count its inputs and to pick some from all over it."""
        self.path, self._output = Path(os.path.realpath(folder)), Path(os.path.realpath(output))
        self._root = os.path.join(self.path, "")
        try:
            os.scandir(self.path).close()
        except OSError as error:
            raise InputError(f"can't read the folder {folder}: {error.strerror}") from None
        if self._output.exists() and self._output.samefile(self.path):
            raise ContextError(f"the outputs would overwrite the inputs in {folder}: name another")
        self._suffixes: set[str] = set()
        self.sample: list[str] = []
        self.count = self.ignored = 0
        chance = random.Random(0)
        for name in self:
            self.count += 1
            self._suffixes.add(name[-4:])
            if self.count <= sample_size:
                self.sample.append(name)
            elif (slot := chance.randrange(self.count)) < sample_size:
                self.sample[slot] = name
        if not self.count:
            raise InputError(f"there is no .npz or .npy file in {folder} or its subfolders")
        self.sample.sort()
        self._suffixes = set(filter(_is_numpy, self._suffixes))

    def __iter__(self) -> Iterator[str]:
        """A subfolder that can't be listed is named too, so that `read` reports it."""
        self.ignored = 0
        return self._walk("", (self.path,))

    def holds(self, path: Path) -> bool:
        """Whether this path, which has no links, lies among the inputs."""
        return path.is_relative_to(self.path) and not self._among_outputs(path)

    def _among_outputs(self, path: Path) -> bool:
        """Where one folder is inside the other, the inner one counts."""
        inner_inputs = self.path.is_relative_to(self._output) and path.is_relative_to(self.path)
        return path.is_relative_to(self._output) and not inner_inputs

    def _walk(self, prefix: str, above: tuple[Path, ...]) -> Iterator[str]:
        try:
            if len(above) > MAX_DEPTH:
                raise OSError
            with os.scandir(self._root + prefix) as entries:
                for entry in entries:
                    if not entry.name.startswith("."):
                        yield from self._found(entry, prefix + entry.name, above)
        except OSError:
            yield prefix

    def _found(self, entry: os.DirEntry[str], name: str, above: tuple[Path, ...]) -> Iterator[str]:
        linked = entry.is_symlink()
        if os.path.isdir(entry) if linked else entry.is_dir():
            real = Path(os.path.realpath(entry))
            loops = any(folder.is_relative_to(real) for folder in above)
            if not loops and not (self._output.exists() and real.samefile(self._output)):
                self._check_link(entry, real)
                yield from self._walk(name + os.sep, (*above, real))
        elif not _is_numpy(name) or self._has_dumped_inputs(name):
            self.ignored += 1
        else:
            if linked:
                self._check_link(entry, Path(os.path.realpath(entry)))
            yield name

    def _check_link(self, entry: os.DirEntry[str], real: Path) -> None:
        if self._among_outputs(real):
            raise ContextError(
                f"{entry.path} is a link into the output folder, where it could be overwritten: "
                "name another output folder"
            )

    def _has_dumped_inputs(self, name: str) -> bool:
        return name.endswith(_DUMPED_OUTPUTS) and os.path.lexists(
            self._root + name.removesuffix(_DUMPED_OUTPUTS) + _DUMPED_INPUTS
        )

    def read(self, name: str) -> bytes:
        path = self._root + name
        try:
            if name[-1:] in (os.sep, ""):
                os.scandir(path).close()
                raise InputError(f"the folder can't be listed, or is over {MAX_DEPTH} levels deep")
            status = os.stat(path)
            if not stat.S_ISREG(status.st_mode):  # Opening a pipe would wait for ever.
                raise InputError("it isn't an ordinary file")
            if status.st_size > npz.MAX_UNPACKED_BYTES:
                raise InputError(f"the file is over {npz.MAX_UNPACKED_BYTES >> 30} GiB: split it")
            with open(path, "rb", buffering=0) as file:
                return file.read()
        except OSError as error:
            raise InputError(f"it can't be read: {error.strerror}") from None

    def output_name(self, name: str) -> str:
        """No two inputs get the same, and each gets the same every time."""
        if name.endswith(_DUMPED_INPUTS):
            return name.removesuffix(_DUMPED_INPUTS) + _DUMPED_OUTPUTS
        if name.endswith(".npz"):
            return name
        stem = name[:-4]
        if self._claimed(stem, name):
            stem = name
            while self._claimed(stem, name):
                stem += ".npz"
        return stem + ".npz"

    def _claimed(self, stem: str, asker: str) -> bool:
        """Whether another input than `asker` might have the output `stem.npz`."""
        rivals = [stem + suffix for suffix in self._suffixes if stem + suffix != asker]
        return self._has_dumped_inputs(stem + ".npz") or any(
            os.path.lexists(self._root + rival) and not self._same(rival, asker) for rival in rivals
        )

    def _same(self, one: str, other: str) -> bool:
        """Where the file system ignores case, `a.NPZ` finds itself as `a.npz`."""
        statuses = (os.lstat(self._root + name) for name in (one, other))
        return one.lower() == other.lower() and os.path.samestat(*statuses)
