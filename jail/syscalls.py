"""Which system calls an executor may make, and why. Any call not named here gets ENOSYS.

ENOSYS is the default because libraries fall back from it, and because it also covers the calls
that the kernel gains after this table was written. That is what clone3, io_uring, openat2,
memfd_create, SysV IPC, splice, sendfile and inotify get.
"""

import dataclasses
import errno
import os

from jail.plan import SELF, Mode

KILL = 0x80000000
ALLOW = 0x7FFF0000
NOTIFY = 0x7FC00000
_ERRNO = 0x00050000
PRETEND = _ERRNO  # Returns 0 and does nothing.
EPERM = _ERRNO | errno.EPERM
ENOSYS = _ERRNO | errno.ENOSYS
EOPNOTSUPP = _ERRNO | errno.EOPNOTSUPP

_ALL_BITS = 2**64 - 1


@dataclasses.dataclass(frozen=True)
class Arg:
    """Holds when the argument's bits under `mask` equal `value`."""

    index: int
    value: int
    mask: int = _ALL_BITS


@dataclasses.dataclass(frozen=True)
class Rule:
    """`calls` get `action`, but ALLOW in the `unless` cases and PRETEND in the `pretend` cases.

    A case holds when each of its `Arg`s does.
    """

    action: int
    calls: str
    why: str
    unless: tuple[tuple[Arg, ...], ...] = ()
    pretend: tuple[tuple[Arg, ...], ...] = ()


def _one_of(index: int, *values: int, mask: int = _ALL_BITS) -> tuple[tuple[Arg, ...], ...]:
    return tuple((Arg(index, value, mask),) for value in values)


# CLONE_VM, FS, FILES, SIGHAND and THREAD, so that a run has one memory and one descriptor table.
_THREAD = 0x00010F00
# CLONE_SYSVSEM, SETTLS, PARENT_SETTID, CHILD_CLEARTID, DETACHED and CHILD_SETTID.
_THREAD_OPTIONS = 0x017C0000
_MAP_SHARED, _MAP_ANONYMOUS, _MAP_HUGETLB = 0x01, 0x20, 0x40000
_MSG_OOB = 1
_AF_UNIX, _SOCK_STREAM, _SOCK_TYPE_MASK = 1, 1, 0xF
_S_IFMT, _S_IFIFO = 0o170000, 0o010000


def _not_core(index: int) -> list[Arg]:
    """Each is a bit in which a resource differs from RLIMIT_CORE, 4."""
    return [Arg(index, ~4 & bit, bit) for bit in (1, 2, 4, 8)]


_COMMON = (
    Rule(KILL, "execve execveat fork vfork", "a run is one process"),
    Rule(
        KILL,
        "clone",
        "a run is one process, of many threads",
        unless=_one_of(0, _THREAD, mask=_ALL_BITS & ~_THREAD_OPTIONS),
    ),
    Rule(
        KILL,
        "ptrace process_vm_readv process_vm_writev process_madvise pidfd_getfd kcmp",
        "reaches into another process",
    ),
    Rule(
        KILL,
        "mount umount2 pivot_root chroot unshare setns open_tree move_mount fsopen fsconfig "
        "fsmount fspick mount_setattr open_by_handle_at",
        "rearranges the jail",
    ),
    Rule(
        KILL,
        "bpf perf_event_open userfaultfd keyctl add_key request_key modify_ldt",
        "a common step in kernel exploits",
    ),
    Rule(
        KILL,
        "init_module finit_module delete_module kexec_load kexec_file_load reboot swapon swapoff "
        "acct iopl ioperm settimeofday clock_settime sethostname setdomainname",
        "administers the machine",
    ),
    Rule(EPERM, "socket connect bind listen accept accept4", "there is no network"),
    Rule(
        EPERM,
        "socketpair",
        "asyncio wakes its loop through a stream pair; a datagram pair can send to any address",
        unless=((Arg(0, _AF_UNIX), Arg(1, _SOCK_STREAM, _SOCK_TYPE_MASK)),),
    ),
    Rule(
        EPERM,
        "sendmsg sendmmsg setsockopt",
        "descriptors in flight and grown buffers hide memory and files",
    ),
    Rule(
        EPERM,
        "sendto",
        "out-of-band data on Unix sockets has had kernel bugs, and nothing needs it",
        unless=_one_of(3, 0, mask=_MSG_OOB),
    ),
    Rule(EPERM, "kill tgkill", "a program may signal itself alone", unless=_one_of(0, SELF)),
    Rule(
        EPERM,
        "tkill rt_sigqueueinfo rt_tgsigqueueinfo pidfd_open pidfd_send_signal setpgid setsid "
        "sched_setscheduler sched_setparam sched_setattr ioprio_set migrate_pages move_pages",
        "can be aimed at another process",
    ),
    Rule(
        EPERM,
        "sched_setaffinity getpgid getsid",
        "for the caller alone",
        unless=_one_of(0, 0, SELF),
    ),
    Rule(
        EPERM,
        "prlimit64",
        "for the caller alone, and the core limit is only read: see rlimits.py",
        unless=tuple((Arg(0, pid), arg) for pid in (0, SELF) for arg in (Arg(2, 0), *_not_core(1))),
    ),
    Rule(EPERM, "setrlimit", "as prlimit64", unless=tuple((arg,) for arg in _not_core(0))),
    Rule(
        EPERM,
        "getpriority setpriority",
        "for the caller alone, not its group or its user",
        unless=((Arg(0, os.PRIO_PROCESS), Arg(1, 0)),),
    ),
    Rule(
        EPERM,
        "setuid setgid setreuid setregid setresuid setresgid setfsuid setfsgid setgroups capset",
        "a change of identity clears the parent-death signal",
    ),
    Rule(
        EPERM,
        "prctl",
        "a thread may set and get its name, but not clear its parent-death signal",
        unless=_one_of(0, 15, 16),
    ),
    Rule(
        EPERM,
        "ioctl",
        "TCGETS, TIOCGWINSZ, FIONREAD, FIONBIO, FIONCLEX, FIOCLEX and TCGETS2 are all Python needs",
        unless=_one_of(1, 0x5401, 0x5413, 0x541B, 0x5421, 0x5450, 0x5451, 0x802C542A),
    ),
    Rule(
        EPERM,
        "fcntl",
        "duplicates and flags, but no owner to signal, no lease, no larger pipe and no real lock",
        unless=_one_of(1, 0, 1, 2, 3, 4, 5, 36, 1030),
        pretend=_one_of(1, 6, 7, 37, 38),
    ),
    Rule(
        PRETEND,
        "flock",
        "a lock is kernel memory, can block the host, and keeps a deleted file while it is awaited",
    ),
    Rule(
        EPERM,
        "mmap",
        "the resident size shows neither huge pages nor unmapped shared anonymous ones",
        unless=tuple((Arg(3, 0, _MAP_HUGETLB | bit),) for bit in (_MAP_SHARED, _MAP_ANONYMOUS)),
    ),
    Rule(
        EPERM,
        "madvise",
        "allocators' advice, but none that pages memory out of the resident size",
        unless=_one_of(2, 0, 1, 2, 3, 4, 8, 14, 15, 16, 17, 18),
    ),
    Rule(EPERM, "mknodat", "named pipes alone", unless=_one_of(2, _S_IFIFO, mask=_S_IFMT)),
    Rule(EOPNOTSUPP, "fallocate", "fills a disk at once; libc falls back to writing"),
    Rule(
        EOPNOTSUPP,
        "getxattr lgetxattr fgetxattr listxattr llistxattr flistxattr setxattr lsetxattr fsetxattr "
        "removexattr lremovexattr fremovexattr",
        "Landlock does not cover them, and shutil.copy2 accepts this answer",
    ),
    Rule(
        ALLOW,
        "read write readv writev pread64 pwrite64 preadv pwritev preadv2 pwritev2 lseek close "
        "dup dup2 dup3 pipe pipe2 fsync fdatasync ftruncate fadvise64",
        "input and output on descriptors that it has",
    ),
    Rule(
        ALLOW,
        "stat lstat fstat newfstatat statx statfs fstatfs access faccessat faccessat2 readlink "
        "readlinkat getdents getdents64 getcwd chdir fchdir creat rmdir unlink unlinkat rename "
        "renameat renameat2 link linkat symlink symlinkat",
        "files, which the private root and Landlock confine",
    ),
    Rule(ALLOW, "brk munmap mremap mprotect msync membarrier", "its own memory"),
    Rule(
        ALLOW,
        "futex set_robust_list set_tid_address rseq sched_yield sched_getaffinity sched_getparam "
        "sched_getscheduler sched_get_priority_min sched_get_priority_max getcpu exit exit_group",
        "threads",
    ),
    Rule(
        ALLOW,
        "rt_sigaction rt_sigprocmask rt_sigreturn rt_sigpending rt_sigsuspend rt_sigtimedwait "
        "sigaltstack restart_syscall pause alarm getitimer setitimer",
        "its own signals",
    ),
    Rule(
        ALLOW,
        "poll ppoll select pselect6 epoll_create epoll_create1 epoll_ctl epoll_wait epoll_pwait "
        "epoll_pwait2 eventfd2",
        "event loops; polars panics without eventfd2",
    ),
    Rule(
        ALLOW,
        "recvfrom recvmsg shutdown getsockname getpeername getsockopt",
        "the broker's socket and asyncio's pair, both connected already",
    ),
    Rule(
        ALLOW,
        "clock_gettime clock_getres clock_nanosleep nanosleep gettimeofday time times getrusage",
        "time",
    ),
    Rule(
        ALLOW,
        "getpid getppid gettid getpgrp getuid geteuid getgid getegid getresuid getresgid getgroups "
        "getrlimit capget uname sysinfo wait4",
        "facts about itself",
    ),
    Rule(ALLOW, "getrandom", "seeds random and uuid4"),
)

_METADATA = "chmod fchmod fchmodat chown fchown lchown fchownat utime utimes futimesat utimensat"

_WITH_PRIVATE_ROOT = (
    Rule(
        ALLOW,
        f"open openat truncate mkdir mkdirat umask {_METADATA}",
        "every mount but the workspace is read-only",
    ),
)


def _opening(call: str, flags_index: int) -> Rule:
    return Rule(
        EPERM,
        call,
        "Landlock misses O_TRUNC without write access before ABI 3, and access mode 3 always",
        unless=(
            *_one_of(flags_index, os.O_WRONLY, os.O_RDWR, mask=os.O_ACCMODE),
            *_one_of(flags_index, os.O_RDONLY, mask=os.O_ACCMODE | os.O_TRUNC),
        ),
    )


_WALKABLE = "the janitor must be able to enter every folder"
_ON_THE_HOST = (
    _opening("open", 1),
    _opening("openat", 2),
    Rule(PRETEND, _METADATA, "Landlock does not cover them, and shutil.copy must not fail"),
    Rule(EPERM, "mkdir", _WALKABLE, unless=_one_of(1, 0o700, mask=0o700)),
    Rule(EPERM, "mkdirat", _WALKABLE, unless=_one_of(2, 0o700, mask=0o700)),
    Rule(PRETEND, "umask", _WALKABLE, unless=_one_of(0, 0, mask=0o700)),
)

# In landlock mode the zygote loads these, and executors inherit them. All else is allowed.
ZYGOTE_RULES = (
    Rule(EPERM, "socket", "the zygote has no network either"),
    Rule(NOTIFY, "clone", "the zygote counts threads", unless=_one_of(0, 0, mask=0x00010000)),
)


def rules(mode: Mode, landlock_abi: int) -> tuple[Rule, ...]:
    if mode == "namespaces":
        return (*_COMMON, *_WITH_PRIVATE_ROOT)
    truncate = Rule(ALLOW if landlock_abi >= 3 else EPERM, "truncate", "Landlock's from ABI 3 on")
    return (*_COMMON, *_ON_THE_HOST, truncate)
