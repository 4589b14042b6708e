"""Fetching Debian 13 packages with the machine's apt, apart from the machine's own state."""

import contextlib
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from hal.plugin import BackendUnavailableError, Progress

SUITE = "trixie"
KEYRING = Path(f"/usr/share/keyrings/debian-archive-{SUITE}-automatic.gpg")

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
    """The Debian mirror that the user names, or else those among the machine's sources."""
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
    if not found:
        raise BackendUnavailableError(
            "apt's sources name no Debian mirror: set HAL_DEBIAN_MIRROR to the address of one"
        )
    return list(dict.fromkeys(found))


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
    if not KEYRING.exists():
        raise BackendUnavailableError(
            f"the key that signs Debian 13 is missing ({KEYRING}): "
            "install or update the package debian-archive-keyring"
        )
    archives = state / "var/cache/apt/archives"
    for folder in ("etc/apt/apt.conf.d", "etc/apt/preferences.d", "var/lib/apt/lists", "tmp"):
        (state / folder).mkdir(parents=True)
    archives.mkdir(parents=True)
    (state / "status").touch()
    (state / "apt.conf").write_bytes(os.fsencode(_configuration(state, architecture)))
    environment = {"APT_CONFIG": str(state / "apt.conf"), "TMPDIR": str(state / "tmp")}

    def apt_get(step: str, *arguments: str) -> None:
        progress(step, 0, 100)
        run_tool(["apt-get", "-qy", *arguments], environment, lambda n: progress(step, n, 100))

    failures = []
    for mirror in mirrors():
        source = f"deb [signed-by={KEYRING}] {mirror} {SUITE} main\n"
        (state / "etc/apt/sources.list").write_text(source)
        try:
            apt_get("Reading Debian 13's package list", "update")
            apt_get(f"Downloading {packages[0]}", "install", "--download-only", *packages)
        except BackendUnavailableError as error:
            failures.append(str(error))
        else:
            return sorted(archives.glob("*.deb"))
    raise BackendUnavailableError(
        "\n".join([*failures, "Check the network, and the mirror and proxy that apt is set to use"])
    )
