"""Four shards on a two-node Ray cluster on loopback, against one index. A builder and an actor are killed.

python experiments/sharding.py
"""

import os
import signal
import tempfile
from pathlib import Path
from unittest.mock import patch

from common import WORK, colbertv2, dataset, interleaved, row

import flint_colbert as flint
from flint_colbert.evaluation.evaluate import search_all
from flint_colbert.evaluation.metrics import score_run
from flint_colbert.index import cluster, sharding
from flint_colbert.plaid import files


def index_run(judged, index):
    return {key: {hit.id: hit.score for hit in hits} for key, hits in search_all(judged.queries, index, 11)}


def build_and_die_once(shard, *arguments):
    """In a worker: build on cached token states. The first to reach a chunk is killed there."""
    from flint_colbert.index import sharding

    write, mark = files.write_chunk, shard.parents[2] / "killed"

    def dying(*given):
        if not mark.exists():
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        write(*given)

    with (
        patch.object(sharding.Record, "load_encoder", lambda *_: colbertv2()),
        patch.object(files, "write_chunk", dying),
    ):
        sharding._build(shard, *arguments)


if __name__ == "__main__":
    os.environ["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")])
    with cluster.on_loopback() as ray:
        from ray.cluster_utils import Cluster

        node = {"num_cpus": 1, "node_ip_address": "127.0.0.1", "object_store_memory": 1 << 28}
        nodes = Cluster(initialize_head=True, head_node_args={**node, "include_dashboard": False})
        nodes.add_node(**node)
    judged, encoder = dataset("scifact"), colbertv2()
    with tempfile.TemporaryDirectory(dir=WORK) as scratch, patch.object(sharding, "_build", build_and_die_once):
        sharded = flint.Index.build(Path(scratch, "four"), judged.corpus, encoder, shards=4, ray_address=nodes.address)
        indexes = {"one": flint.Index.build(Path(scratch, "one"), judged.corpus, encoder), "four": sharded}
        before = index_run(judged, sharded)
        actors = list(sharded._actors._running.values())
        places = ray.get([a.__ray_call__.remote(lambda _: (os.getpid(), os.getppid())) for a in actors])
        os.kill(places[0][0], signal.SIGKILL)
        print(f"A builder died: {Path(scratch, 'killed').exists()}; nodes with actors: {len({p for _, p in places})}")
        print(f"After an actor is killed, the hits are the same: {index_run(judged, sharded) == before}")
        times = interleaved({name: index.search for name, index in indexes.items()}, list(judged.queries.values())[:50])
        row("shards", "nDCG@10", "median ms, on cached token states")
        for name, index in indexes.items():
            row(name, score_run(index_run(judged, index), judged)["nDCG@10"], times[name])
    ray.shutdown()
    nodes.shutdown()
