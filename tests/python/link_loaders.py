"""Seeded loaders, with workers and without. A script, as spawned workers import it."""

import contextlib
import os

import torch
import torch_pinion as pinion
from pyg_peer import import_pyg

pyg = import_pyg()


def epochs(data, cores=None, prefetch=False, **options):
    options |= {"batch_size": 100, "shuffle": True, "seed": 1, "neg_sampling_ratio": 1}
    loader = pinion.pyg.LinkNeighborLoader(data, [2, 2], **options)
    state, results = torch.get_rng_state(), []
    with loader.enable_cpu_affinity(cores) if cores else contextlib.nullcontext():
        for epoch in (0, 1, 0):
            loader.set_epoch(epoch)
            batches = list(pinion.data.Prefetcher(loader, "pinion") if prefetch else loader)
            assert all(batch.x.cpu().view(-1).equal(batch.n_id.cpu() * 2) for batch in batches)
            results.append([(batch.input_id.tolist(), batch.e_id.tolist()) for batch in batches])
    assert results[0] == results[2] != results[1]
    assert torch.get_rng_state().equal(state)
    return results


def main():
    pinion.register("sim")
    ids = torch.randint(2**60, (50,))
    table, edges = pinion.HashTensor(ids, ids.view(-1, 1) * 2), ids[torch.randint(50, (2, 300))]
    data = pyg.data.Data(x=table, edge_index=edges)
    cached = pyg.data.Data(x=pinion.CachedHashTensor(table, "pinion", 10), edge_index=edges)
    expected = epochs(data)
    fork = {"num_workers": 2, "multiprocessing_context": "fork"}
    spawn = {"num_workers": 1, "multiprocessing_context": "spawn", "persistent_workers": True}
    cores = [min(os.sched_getaffinity(0))]
    assert epochs(data, prefetch=True) == expected
    assert epochs(data, cores * 2, pin_memory=True, **fork) == expected
    assert (
        epochs(data, prefetch=True, persistent_workers=True, filter_per_worker=False, **fork)
        == expected
    )
    assert epochs(cached, **fork) == expected
    assert epochs(pyg.data.Data(x=table.to("pinion"), edge_index=edges), **fork) == expected
    assert epochs(data, cores, **spawn) == epochs(cached, **spawn) == expected


if __name__ == "__main__":
    main()
