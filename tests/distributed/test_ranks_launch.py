"""The real ways to start ranks: `--devices`, and two torchrun agents as two machines."""

import os
import socket
import subprocess
import sys
import time
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import pytest

from comfyui_h3.h3.distributed import joining
from support import ranks
from support.command import h3
from support.compare import assert_matches
from support.forking import KILLED
from support.ranks import PATIENCE, has_ended, request, run_ranks
from support.renders import saved_latents

pytestmark = [pytest.mark.forks, pytest.mark.slow]
STEPS = "--steps=30"  # so that a kill after the first comes long before the last


@pytest.fixture(scope="module")
def check(tiny, tmp_path_factory):
    folder, latents = tmp_path_factory.mktemp("alone"), []
    for flags in [], ["--prompt=A boat."]:
        h3(*request(tiny, folder, STEPS, *flags))
        latents.append(saved_latents(folder / "latents"))
    return lambda folder: assert_matches(saved_latents(folder / "latents"), latents[0], 1e-4, latents[1])


def worker_ends(record):
    pid, killed_at = record.read_text().split()
    while not has_ended(int(pid)) and time.time() < float(killed_at) + 30:
        time.sleep(0.05)
    return time.time() < float(killed_at) + 30


def test_devices_ends_when_either_rank_is_killed_and_then_resumes(tiny, tmp_path, check):
    ranks.require_gloo()
    command, record = request(tiny, tmp_path, "--devices=2", STEPS), tmp_path / "follower"
    (ended,) = run_ranks([command], partial(ranks.killing_in_devices, "follower", record))
    assert ended.status == 1 and worker_ends(record)
    assert ended.err.count("h3: A rank was lost") == 1 and "on rank 1" in ended.err
    assert f"status {KILLED}" in ended.err

    (ended,) = run_ranks([command], partial(ranks.killing_in_devices, "launcher", record))
    assert ended.status == KILLED and worker_ends(record)

    (ended,) = run_ranks([command])
    assert ended.status == 0 and "Resuming after step" in ended.err, ended.err
    check(tmp_path)


@pytest.mark.parametrize("is_done", [False, True])
def test_a_rank_that_has_left_is_a_loss_only_while_there_is_work(monkeypatch, is_done):
    def closed(tensor):
        raise RuntimeError("Connection closed by peer")

    monkeypatch.setattr(joining.dist, "all_reduce", closed)
    done = SimpleNamespace(wait=lambda seconds: is_done)
    with nullcontext() if is_done else pytest.raises(SystemExit, match="closed by peer"):
        joining._beat(done, sys.exit)


@pytest.mark.skipif(sys.platform != "linux", reason="needs `lo`, and torchrun, which Windows builds lack")
def test_two_torchrun_agents_work_as_two_machines(tiny, tmp_path, check):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"]
    agents = [
        subprocess.Popen(
            [
                *torchrun,
                f"--node-rank={node}",
                "-m",
                "--",
                "comfyui_h3",
                *request(tiny, tmp_path / str(node), STEPS),
                "--json",
            ],
            env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
            cwd=tmp_path,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for node in range(2)
    ]
    try:
        # The second first: if it has failed, the other waits for it in silence.
        second, other_problem = agents[1].communicate(timeout=PATIENCE)
        assert agents[1].returncode == 0, other_problem
        first, problem = agents[0].communicate(timeout=PATIENCE)
    finally:
        for agent in agents:
            agent.kill()
    assert agents[0].returncode == 0, problem
    assert '"output"' in first and not second and not any((tmp_path / "1").iterdir())
    check(tmp_path / "0")
