"""A rank that has ended serves the others, and one that has failed ends the job.

In the script, no rank ends by a clock. So a launch that is wrong fails at its own timeout.
"""

import pytest

from tests.support.launch import forked, free_port, fresh_ranks

SCRIPT = """
import os, sys, time, torch, torch.distributed as dist, shardwise
from unittest import mock
from shardwise._comm.rendezvous import polls
from shardwise._unshard import server
from tests.core.test_lone_reads import check_everything
from tests.large_models.support import stage_3

def main(rank, ending):
    dist.init_process_group("gloo", rank=rank, world_size=2)
    pair = stage_3(torch.optim.Adam).train(2)
    if os.fork() == 0:
        server._end()
        os._exit(0)
    os.wait()
    if rank == 1:
        assert ending != "raises", "the script's own fault"
        if ending == "exits":
            sys.exit("bad data")
        if ending == "raises SystemExit":
            raise SystemExit(1)
        try:
            sys.exit(1)  # which is no failure, if the script catches it
        except SystemExit:
            pass
        if ending == "reads":
            dist.destroy_process_group()
        sys.exit(0)
    if ending in ("raises", "exits"):
        time.sleep(3600)
    if ending in ("raises SystemExit", "barrier"):
        dist.barrier()
    if ending == "trains":
        pair.train(1)
    if ending == "saves":
        shardwise.save_checkpoint(sys.argv[-1] + ".saved", optimizer=pair.optimizer)
    with mock.patch.object(server, "own_status", side_effect=server.own_status) as asked:
        assert any(asked.call_count >= 3 for _ in polls(60))  # so rank 1 has ended, and stays
    dist.destroy_process_group()
    check_everything(pair)
    print("read alone", flush=True)

if __name__ == "__main__":
    if "RANK" in os.environ:
        main(int(os.environ["RANK"]), sys.argv[1])
    elif sys.argv[2] == "parent":
        (child := torch.multiprocessing.Process(target=main, args=(1, sys.argv[1]))).start()
        with mock.patch.object(dist, "destroy_process_group"), mock.patch(__name__ + ".polls") as p:
            p.side_effect = lambda _: child.join() or iter(())
            try:
                main(0, sys.argv[1])
            except AssertionError:
                print("joined")
    else:
        torch.multiprocessing.start_processes(main, sys.argv[1:2], 2, start_method=sys.argv[2])
"""


@pytest.mark.parametrize(
    ("ending", "launcher", "expected"),
    [
        ("reads", "torchrun", "read alone"),
        ("reads", "fork", "read alone"),
        ("reads", "parent", "joined"),
        ("exits", "torchrun", "bad data"),
        ("raises", "torchrun", "the script's own fault"),
        ("raises", "fork", "the script's own fault"),
        ("raises SystemExit", "torchrun", "exitcode  : 1"),
        ("barrier", "fork", "dist.barrier()"),
        ("trains", "fork", "rank 1 has ended its script"),
        ("saves", "fork", "every rank must call it, but rank 1 has ended its script"),
    ],
)
def test_the_end_of_the_script(tmp_path, ending, launcher, expected):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    if launcher == "torchrun":
        done = fresh_ranks(script, ending, check=False, timeout=100)
    else:
        address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        done = forked(script, ending, launcher, tmp_path, env=address, check=False, timeout=100)
    assert expected in done.stdout and "terminate called" not in done.stdout, done.stdout
    assert (done.returncode == 0) == (ending == "reads"), done.stdout
