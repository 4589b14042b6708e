"""Makes hal's own code, here and in its workers, see the system that PRETEND_PLATFORM names.

Other packages still see Linux, as their compiled parts are Linux's.
"""

import builtins
import os
import re
import sys
import sysconfig
import types

PLATFORM = os.environ["PRETEND_PLATFORM"]
_ROOT = os.path.realpath(os.path.join(__file__, "../../../.."))
_OURS = tuple(os.path.join(_ROOT, folder, "") for folder in ("hal", "plugins"))
_STANDARD = sysconfig.get_path("stdlib")

_LINUX_ONLY = (
    r"sched_(?!yield).*|memfd_create|MFD_.*|O_(TMPFILE|PATH|DIRECT|NOATIME)|pipe2|pidfd_.*|eventfd"
    r"|posix_f.*|fdatasync|copy_file_range|splice|[gs]etxattr|epoll|MADV_(REMOVE|HUGEPAGE|DONT[DF].*)"
    r"|MAP_POPULATE|prlimit|RUSAGE_THREAD|sigtimedwait|sigwaitinfo|SIG(RT.*|POLL|PWR)|F_.*_(SZ|SEALS)"
)
_POSIX_ONLY = (
    r"fork|register_at_fork|killpg|get(e?[ug]id|pg.*|loadavg)|setsid|pread|pwrite|poll|POLL.*|uname"
    r"|statvfs|fchmod|f?chown|sysconf|nice|mkfifo|lockf|set_blocking|W(IF|TERM|NOHANG).*|alarm"
    r"|O_(DIRECTORY|NONBLOCK|NOFOLLOW|CLOEXEC|ASYNC)|pthread_.*|setitimer|MADV_.*|PROT_.*|MAP_.*"
    r"|SIG(KILL|ALRM|IO|HUP|USR.|PIPE|CHLD|QUIT|STOP|XFSZ)"
)
_MISSING = re.compile({"darwin": _LINUX_ONLY, "win32": f"{_LINUX_ONLY}|{_POSIX_ONLY}"}[PLATFORM])
_MISSING_MODULES = {"darwin": (), "win32": ("fcntl", "grp", "pwd", "resource", "termios")}[PLATFORM]
_CHANGED = {("sys", "platform"): PLATFORM, ("os", "name"): "nt" if PLATFORM == "win32" else "posix"}
_MODULES = ("fcntl", "mmap", "os", "resource", "select", "signal", "sys")
_import = builtins.__import__


class _Reduced(types.ModuleType):
    def __getattr__(self, name):
        if _MISSING.fullmatch(name):
            raise AttributeError(f"{PLATFORM} has no {self.__name__}.{name}")
        return _CHANGED.get((self.__name__, name)) or getattr(sys.modules[self.__name__], name)


def _import_as_there(name, globals=None, locals=None, fromlist=(), level=0):
    module = _import(name, globals, locals, fromlist, level)
    if not str((globals or {}).get("__file__")).startswith(_OURS):
        return module
    if name in _MISSING_MODULES:
        raise ModuleNotFoundError(f"{PLATFORM} has no module {name}")
    return _Reduced(name) if name in _MODULES else module


def _hide_the_kernels_files(event, arguments):
    reads = event in ("open", "os.listdir", "os.scandir", "os.link")
    if reads and str(arguments[0]).startswith(("/proc/", "/sys/", "/dev/shm")):
        frame = sys._getframe(1)
        while frame.f_back and frame.f_code.co_filename.startswith((_STANDARD, "<frozen")):
            frame = frame.f_back
        if frame.f_code.co_filename.startswith(_OURS):
            raise FileNotFoundError(2, f"{PLATFORM} has no such file", arguments[0])


builtins.__import__ = _import_as_there
sys.addaudithook(_hide_the_kernels_files)
