"""Fetching Debian 13 packages with the machine's apt, apart from the machine's own state."""

import contextlib
import os
import re
import shutil
import subprocess
import tarfile
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from hal.plugin import BackendUnavailableError, Progress

SUITE = "trixie"
KEYRING = Path(f"/usr/share/keyrings/debian-archive-{SUITE}-automatic.gpg")
FINGERPRINT = "04B54C3CDCA79751B16BC6B5225629DF75B188BD"
"""Of the key that signs the suite. A copy of the key from a mirror counts only if it has this."""
DEFAULT_MIRROR = "http://deb.debian.org/debian"

_CODENAMES = {"bullseye", "bookworm", "trixie", "forky", "duke", "sid"}
# How to reach a mirror carries over. Hooks don't, nor does anything that weakens a signature.
_INHERITED = re.compile(
    r"Acquire::(https?::|Retries|ForceIPv|Check-Date|Check-Valid-Until|Max-FutureTime)", re.I
)
_STATUS = re.compile(r"dlstatus:[^:]*:([\d.]+):")


def run_tool(
    command: Sequence[str | Path],
    environment: Mapping[str, str] | None = None,
    on_percent: Callable[[float], None] | None = None,
) -> str:
    """Run a program to its end and give what it printed."""
    lines = []
    with subprocess.Popen(
        command,
        env={**os.environ, "LC_ALL": "C", **(environment or {})},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="surrogateescape",
    ) as process:
        try:
            for line in process.stdout or ():
                if not (status := _STATUS.match(line)):
                    lines.append(line)
                elif on_percent:
                    on_percent(float(status[1]))
        except BaseException:
            process.kill()
            raise
    if process.returncode:
        raise BackendUnavailableError(f"{command[0]} failed:\n{''.join(lines[-8:]).strip()}")
    return "".join(lines)


def _sources(*flags: str) -> list[dict[str, str]]:
    # Without the last two options, apt may write its caches outside the install.
    no_caches = ["-o", "Dir::Cache::pkgcache=", "-o", "Dir::Cache::srcpkgcache="]
    listing = run_tool(["apt-get", "indextargets", *no_caches, *flags])
    return [dict(re.findall(r"^([\w-]+): (.*)$", part, re.M)) for part in listing.split("\n\n")]


def mirrors() -> list[str]:
    """The Debian mirror that the user names, or those among the machine's sources, or Debian's."""
    if named := os.environ.get("HAL_DEBIAN_MIRROR"):
        return [named]
    labels = {source.get("Repo-URI"): source.get("Label") for source in _sources()}

    def is_debian(source: Mapping[str, str]) -> bool:
        address = source["Repo-URI"]
        if address in labels:
            return labels[address] == "Debian"
        # Its index was never fetched, as in a fresh container, so only the names can tell.
        return source["Release"] in _CODENAMES or address.endswith("/debian/")

    found = [
        source["Repo-URI"]
        for source in _sources("--no-release-info")
        if source.get("Component") == "main" and is_debian(source)
    ]
    return list(dict.fromkeys(found)) or [DEFAULT_MIRROR]


def read_member(archive: Path, pattern: str) -> bytes:
    """The first plain file in a package whose path matches. Nothing is unpacked."""
    unpack = ["dpkg-deb", "--fsys-tarfile", str(archive)]
    with (
        subprocess.Popen(unpack, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as dpkg,
        contextlib.suppress(tarfile.TarError),
        tarfile.open(fileobj=dpkg.stdout, mode="r|") as members,
    ):
        for member in members:
            if member.isfile() and re.fullmatch(pattern, member.name):
                return file.read() if (file := members.extractfile(member)) else b""
    raise BackendUnavailableError(f"{archive.name} is damaged, or has no {pattern}")


def _configuration(state: Path, architecture: str) -> str:
    machine = run_tool(["apt-config", "dump"]).splitlines()
    paths = run_tool(
        ["apt-config", "shell", "a", "Dir::Etc::netrc/f", "b", "Dir::Etc::netrcparts/d"]
    )
    login_file, login_folder = re.findall(r"^[ab]='(.*)'$", paths, re.M)
    own = {
        "Dir": state,  # So the machine's apt.conf.d, with its hooks, is never read.
        "Dir::State::status": state / "status",
        "Dir::Etc::netrc": login_file,
        "Dir::Etc::netrcparts": login_folder,
        "Dir::Cache::pkgcache": "",
        "Dir::Cache::srcpkgcache": "",
        "APT::Architecture": architecture,
        "APT::Architectures": architecture,
        "APT::Install-Recommends": "false",
        "APT::Status-Fd": "1",
        "APT::Update::Error-Mode": "any",
        "APT::Sandbox::User": "root",  # Matters only to root: _apt can't enter a private folder.
        "Acquire::Languages": "none",
    }
    inherited = [line for line in machine if _INHERITED.match(line)]
    return "\n".join([*inherited, *(f'{key} "{value}";' for key, value in own.items()), ""])


@contextlib.contextmanager
def downloaded(
    packages: Sequence[str], architecture: str, folder: Path, progress: Progress
) -> Iterator[list[Path]]:
    """Packages and all that they need, for a while. apt checks signatures and checksums."""
    folder.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="apt-", dir=folder) as state:
        yield _download(packages, architecture, Path(state), progress)


def _download(
    packages: Sequence[str], architecture: str, state: Path, progress: Progress
) -> list[Path]:
    if not (shutil.which("apt-get") and shutil.which("dpkg-deb")):
        raise BackendUnavailableError("this machine has no apt and dpkg to fetch Debian's packages")
    archives = state / "var/cache/apt/archives"
    for folder in ("apt.conf.d", "preferences.d", "trusted.gpg.d"):
        (state / "etc/apt" / folder).mkdir(parents=True)
    for folder in ("var", "tmp"):
        (state / folder).mkdir()
    (state / "status").touch()
    (state / "apt.conf").write_bytes(os.fsencode(_configuration(state, architecture)))
    environment = {"APT_CONFIG": str(state / "apt.conf"), "TMPDIR": str(state / "tmp")}

    def apt_get(step: str, *arguments: str) -> None:
        progress(step, 0, 100)
        run_tool(["apt-get", "-qy", *arguments], environment, lambda n: progress(step, n, 100))

    def fetch(mirror: str, trust: str, *names: str) -> list[Path]:
        shutil.rmtree(state / "var")  # So that nothing fetched on other terms is believed.
        for folder in (archives, state / "var/lib/apt/lists"):
            folder.mkdir(parents=True)
        (state / "etc/apt/sources.list").write_text(f"deb [{trust}] {mirror} {SUITE} main\n")
        apt_get("Reading Debian 13's package list", "update")
        apt_get(f"Downloading {names[0]}", "install", "--download-only", *names)
        return sorted(archives.glob("*.deb"))

    def signer(mirror: str) -> str:
        """Ubuntu 22.04 and 24.04 have no key for the suite, in any package."""
        if KEYRING.exists():
            return str(KEYRING)
        name, copy = "debian-archive-keyring", state / "etc/apt/trusted.gpg.d/debian.gpg"
        copy.unlink(missing_ok=True)
        for archive in fetch(mirror, "trusted=yes", name):
            if archive.name.startswith(name):
                copy.write_bytes(read_member(archive, rf".*/{KEYRING.stem}\.(gpg|pgp)"))
        return FINGERPRINT

    failures = []
    for mirror in mirrors():
        try:
            return fetch(mirror, f"signed-by={signer(mirror)}", *packages)
        except BackendUnavailableError as error:
            failures.append(str(error))
    raise BackendUnavailableError(
        "\n".join(failures)
        + "\nCheck the network, and the mirror and proxy that apt is set to use. "
        "HAL_DEBIAN_MIRROR names another mirror"
    )
