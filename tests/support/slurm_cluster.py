"""Real Slurm in a private network: a controller, and two nodes that are both this machine."""

import contextlib
import os
import secrets
import socket

from tests.support import private_network
from tests.support.commands import ROOT, wait_until

CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={home}/munge.socket,cred_expire=5
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool-%n
SlurmctldPidFile={home}/controller.pid
SlurmdPidFile={home}/%n.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
MpiDefault=none
MailProg=/bin/true
ReturnToService=2
KillWait=10
NodeName=one NodeHostname={host} NodeAddr=127.0.0.1 Port=6821 CPUs=4 RealMemory=64000
NodeName=two NodeHostname={host} NodeAddr=127.0.0.1 Port=6822 CPUs=4 RealMemory=64000
PartitionName=all Nodes=ALL Default=YES State=UP
"""


@contextlib.contextmanager
def start_slurm():
    """Yields a function that runs a shell command on the login node."""
    with private_network.create_private_home({}) as home, private_network.create_private_network() as network:
        (home / "slurm.conf").write_text(CONFIG.format(home=home, host=socket.gethostname().partition(".")[0]))
        (home / "munge.key").write_bytes(secrets.token_bytes(128))
        (home / "munge.key").chmod(0o600)
        env = (
            os.environ
            | private_network.get_ray_environment(home)
            | {"SLURM_CONF": f"{home}/slurm.conf", "PYTHONPATH": str(ROOT)}
        )

        def run_on_login_node(script):
            return network.run_shell(script, env=env).stdout.strip()

        files = " ".join(f"--{name}-file={home}/munge.{name}" for name in ("key", "pid", "log", "seed"))
        # With loopback alone, the C library resolves no address at all.
        run_on_login_node("ip address add 192.0.2.1/32 dev lo")
        run_on_login_node(f"exec >> slurm.log 2>&1; munged --force --socket={home}/munge.socket {files}")
        run_on_login_node("exec >> slurm.log 2>&1; slurmctld -D & slurmd -D -N one & slurmd -D -N two &")
        wait_until(lambda: run_on_login_node("sinfo -h -t idle -o %D") == "2", 60)
        yield run_on_login_node
