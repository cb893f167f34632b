"""How the tests start an MPI job."""

import shutil
import sysconfig

MPIEXEC = shutil.which("mpiexec", path=sysconfig.get_path("scripts"))
# The launcher listens on every interface, so a job gets a network with only a loopback.
ISOLATED = [
    "unshare",
    "--map-root-user",
    "--net",
    "sh",
    "-c",
    'ip link set lo up && exec "$@"',
    "sh",
]
