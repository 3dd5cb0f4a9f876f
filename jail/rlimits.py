"""Resource limits, soft and hard alike, so that a program cannot raise them."""

import resource

from jail.plan import MAX_DESCRIPTORS, MAX_THREADS, Plan


def apply(plan: Plan) -> None:
    limits = {
        resource.RLIMIT_AS: plan.address_space_bytes,
        resource.RLIMIT_FSIZE: plan.sizes.workspace_bytes,
        resource.RLIMIT_NOFILE: MAX_DESCRIPTORS,
        resource.RLIMIT_CORE: 1,  # Too small for a file. A host that pipes cores ignores a 0.
        resource.RLIMIT_MEMLOCK: 0,
        resource.RLIMIT_NICE: 0,
        resource.RLIMIT_RTPRIO: 0,
        resource.RLIMIT_SIGPENDING: 1024,  # Queued signals are kernel memory.
    }
    if plan.mode == "namespaces":
        # Counted for each user namespace. Without one, all runs would share it: see threads.py.
        limits[resource.RLIMIT_NPROC] = MAX_THREADS
    for kind, wanted in limits.items():
        _, ceiling = resource.getrlimit(kind)
        limit = wanted if ceiling == resource.RLIM_INFINITY else min(wanted, ceiling)
        resource.setrlimit(kind, (limit, limit))
