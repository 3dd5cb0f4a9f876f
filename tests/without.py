"""`python without.py CALL,CALL COMMAND...` runs a command on a kernel that lacks those calls."""

import errno
import os
import sys

import pyseccomp

calls, *command = sys.argv[1:]
hidden = pyseccomp.SyscallFilter(pyseccomp.ALLOW)
hidden.set_attr(pyseccomp.Attr.ACT_BADARCH, pyseccomp.ALLOW)  # The jail must stop those, not this.
for call in calls.split(","):
    hidden.add_rule(pyseccomp.ERRNO(errno.ENOSYS), call)
hidden.load()
os.execvp(command[0], command)
