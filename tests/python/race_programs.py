"""Racy programs. Each takes a scene and `fix`, and is clean if that is true."""

import numpy as np
import torch
import torch_pinion as pinion

UPLOAD = "an upload from it may be running"
DOWNLOAD = "a download to it may be running"
STREAMS = "Two streams use the same"
FREED = "freed while another stream"

PROGRAMS = {}


class Scene:
    def __init__(self):
        self.host = torch.ones(4, 4).pin_memory()
        self.x = torch.ones(4, 4, device="pinion")
        self.main, self.side = torch.pinion.current_stream(), torch.pinion.Stream()
        torch.pinion.synchronize()

    def upload(self):
        self.x.copy_(self.host, non_blocking=True)

    def download(self):
        self.host.copy_(self.x, non_blocking=True)


def racy(message):
    def register(program):
        PROGRAMS[program.__name__] = program, message
        return program

    return register


def after(start, message, **uses):
    """The host uses memory after `start`, having waited or not."""
    for name, use in uses.items():

        def program(scene, fix, use=use):
            start(scene)
            if fix:
                scene.main.synchronize()
            use(scene.host)

        PROGRAMS[name] = program, message


after(
    Scene.upload,
    UPLOAD,
    fill=lambda host: host.fill_(1),
    view=lambda host: host.t()[1].mul_(2),
    assignment=lambda host: host.__setitem__((0, 0), 5),
    out=lambda host: torch.add(torch.ones(4, 4), 1, out=host),
    host_copy=lambda host: host.copy_(torch.zeros(4, 4)),
    foreach=lambda host: torch._foreach_zero_([host]),
    gather=lambda host: pinion.HashTensor([7], torch.ones(1, 4)).get([7], out=host[:1]),
    interior_tensor=lambda host: torch.from_numpy(host.numpy()[2:]).zero_(),
)
after(Scene.upload, "as through NumPy", numpy_write=lambda host: np.copyto(host.numpy()[3], 9))
after(
    Scene.download,
    DOWNLOAD,
    item=lambda host: host[1, 1].item(),
    tolist=lambda host: host.tolist(),
    numpy=lambda host: host.numpy(),
    asarray=np.asarray,
    reduction=lambda host: host.sum(),
    clone=lambda host: host.clone(),
    condition=lambda host: bool(host[0, 0]),
    overwrite=lambda host: host.zero_(),
)


@racy("as through NumPy")
def earlier_numpy_alias_of_memory_pinned_in_place(scene, fix):
    array = np.zeros(16, np.float32)
    scene.x.view(16).copy_(pinned := pinion.pin_(torch.from_numpy(array)), non_blocking=True)
    if fix:
        scene.x.sum().item()
    array += 1
    del pinned


@racy(UPLOAD)
def event_recorded_too_early(scene, fix):
    early = scene.main.record_event()
    scene.upload()
    (scene.main.record_event() if fix else early).synchronize()
    scene.host.zero_()


@racy(UPLOAD)
def waiting_for_the_wrong_stream(scene, fix):
    with scene.side:
        scene.upload()
    (scene.side if fix else scene.main).synchronize()
    scene.host.zero_()


@racy(UPLOAD)
def an_operator_is_no_wait(scene, fix):
    scene.upload()
    total = scene.x.sum()
    if fix:
        total.cpu()
    scene.host.zero_()


@racy(UPLOAD)
def ignoring_a_query(scene, fix):
    scene.upload()
    event = scene.main.record_event()
    while not event.query() and fix:
        pass
    scene.host.zero_()


@racy(DOWNLOAD)
def to_cpu(scene, fix):
    result = scene.x.to("cpu", non_blocking=True)
    while not scene.main.query() and fix:
        pass
    result.tolist()


@racy(STREAMS)
def use_before_an_upload_ends(scene, fix):
    with scene.side:
        scene.upload()
    if fix:
        scene.main.wait_stream(scene.side)
    scene.x.sum()


@racy(STREAMS)
def read_of_a_fresh_result(scene, fix):
    scene.y = scene.x * 2
    if fix:
        scene.side.wait_event(scene.main.record_event())
    with scene.side:
        scene.y.sum()


@racy(STREAMS)
def write_after_read(scene, fix):
    with scene.side:
        scene.x.sum()
    if fix:
        scene.side.synchronize()
    scene.x.zero_()


@racy(STREAMS)
def overlapping_slices(scene, fix):
    scene.x[:2].fill_(1)
    with scene.side:
        scene.x[2 if fix else 1 :].fill_(2)


@racy(STREAMS)
def a_row_across_a_column(scene, fix):
    scene.x[:, 0].add_(1)
    with scene.side:
        (scene.x[:, 1:] if fix else scene.x[2]).add_(1)


@racy(STREAMS)
def waiting_the_wrong_way(scene, fix):
    scene.x.add_(1)
    waiter, awaited = (scene.side, scene.main) if fix else (scene.main, scene.side)
    waiter.wait_stream(awaited)
    with scene.side:
        scene.x.add_(1)


@racy(STREAMS)
def table_lookup(scene, fix):
    scene.table = pinion.HashTensor([1, 2, 3, 4], scene.x)
    torch.pinion.synchronize()
    with scene.side:
        scene.upload()
    if fix:
        scene.main.wait_stream(scene.side)
    scene.table[torch.ones(1, dtype=torch.int64, device="pinion")]


@racy(STREAMS)
def gradient(scene, fix):
    scene.x.requires_grad_().square().sum().backward()
    if fix:
        scene.side.wait_stream(scene.main)
    with scene.side:
        scene.x.grad.sum()


@racy("same pinned memory")
def download_into_an_uploads_source(scene, fix):
    scene.y = torch.zeros(4, 4, device="pinion")
    scene.side.wait_stream(scene.main)
    scene.upload()
    with scene.main if fix else scene.side:
        scene.host.copy_(scene.y, non_blocking=True)


@racy(FREED)
def free_without_record_stream(scene, fix):
    with scene.side:
        scene.x.sum()
    if fix:
        scene.x[1:].record_stream(scene.side)
    del scene.x


@racy(FREED)
def free_without_a_wait(scene, fix):
    with scene.side:
        scene.download()
    if fix:
        scene.main.wait_stream(scene.side)
    del scene.x


@racy(FREED)
def free_of_a_prefetched_batch(scene, fix):
    with scene.side:
        batch = scene.host.to("pinion", non_blocking=True)
    scene.main.wait_stream(scene.side)
    batch.sum()
    batch.record_stream(scene.main if fix else scene.side)


@racy(FREED)
def free_before_a_prefetchers_next_wait(scene, fix):
    for number in range(3):
        if fix or number == 0:
            scene.side.wait_stream(scene.main)
        with scene.side:
            batch = scene.host.to("pinion", non_blocking=True)
        scene.main.wait_stream(scene.side)
        batch.sum()
        del batch
