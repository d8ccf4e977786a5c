"""Runs a function on several CPU ranks, which talk through gloo on the loopback interface."""

import datetime
import os
import sys

import torch

CAN_RUN = sys.platform == "linux"  # the ranks are forked, so that the libraries are imported once


def _rank(rank, count, folder, work):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group(
        "cpu:gloo", f"file://{folder}/store{count}", datetime.timedelta(seconds=120), count, rank
    )
    torch.save(work(rank, count), f"{folder}/{count}-{rank}.pt")
    torch.distributed.barrier()
    os._exit(0)  # with no wait for gloo's threads


def on_ranks(count, folder, work):
    """Each rank's `work(rank, count)`. Call it from a process that has run nothing on several threads."""
    torch.multiprocessing.start_processes(_rank, (count, folder, work), count, start_method="fork")
    return [torch.load(f"{folder}/{count}-{rank}.pt") for rank in range(count)]
