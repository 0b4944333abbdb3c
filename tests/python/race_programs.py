"""Racy programs. Each takes a scene and `fix`, and is clean if that is true."""

import io
import os
import pickle
import socket
import tempfile

import numpy as np
import safetensors.torch
import torch
import torch_pinion as pinion
from torch.utils._python_dispatch import TorchDispatchMode

UPLOAD = "an upload from it may be running"
DOWNLOAD = "a download to it may be running"
STREAMS = "Two streams use the same"
FREED = "freed while another stream"
RECYCLED = "recycled memory"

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


def with_file(use):
    def program(host):
        with tempfile.NamedTemporaryFile(buffering=0) as file:
            use(host, file)

    return program


def send(host):
    first, second = socket.socketpair()
    with first, second:
        first.sendmsg([host.numpy()])


def read_zeros(host):
    with open("/dev/zero", "rb", buffering=0) as file:
        file.readinto(host.numpy())


after(
    Scene.upload,
    "as through NumPy",
    numpy_write=lambda host: np.copyto(host.numpy()[3], 9),
    numpy_write_of_the_same_values=lambda host: np.copyto(host.numpy()[3], 1),
    read_from_a_file=read_zeros,
)
after(
    Scene.download,
    DOWNLOAD,
    item=lambda host: host[1, 1].item(),
    tolist=lambda host: host.tolist(),
    numpy=lambda host: host.numpy().sum(),
    asarray=lambda host: np.asarray(host)[3, 3],
    save=lambda host: torch.save(host, io.BytesIO()),
    save_to_a_path=with_file(lambda host, file: torch.save(host, file.name)),
    save_in_the_old_format=with_file(
        lambda host, file: torch.save(host, file.name, _use_new_zipfile_serialization=False)
    ),
    pickling=pickle.dumps,
    safetensors_in_memory=lambda host: safetensors.torch.save({"x": host}),
    safetensors_file=with_file(
        lambda host, file: safetensors.torch.save_file({"x": host}, file.name)
    ),
    tofile=with_file(lambda host, file: host.numpy().tofile(file.name)),
    write=with_file(lambda host, file: file.write(host.numpy())),
    writev=with_file(lambda host, file: os.writev(file.fileno(), [b"x", host.numpy()])),
    send=send,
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


@racy(DOWNLOAD)
def earlier_view_of_which_only_the_end_is_downloaded(scene, fix):
    view = scene.host.numpy()
    scene.host[3].copy_(scene.x[3], non_blocking=True)
    (view[:3] if fix else view).sum()


@racy(DOWNLOAD)
def writing_the_rest_of_the_page_to_a_file(scene, fix):
    scene.host[3].copy_(scene.x[3], non_blocking=True)
    with tempfile.TemporaryFile(buffering=0) as file:
        assert file.write(scene.host.numpy()[: 3 if fix else 4]) == (48 if fix else 64)


@racy(DOWNLOAD)
def earlier_view_of_memory_pinned_in_place(scene, fix):
    array = np.zeros(5000, np.float32)
    pinned = pinion.pin_(torch.from_numpy(array))
    pinned.copy_(torch.ones(5000, device="pinion"), non_blocking=True)
    if fix:
        scene.main.synchronize()
    assert array.sum() == 5000


@racy(DOWNLOAD)
def tolist_of_a_little_memory_pinned_in_place(scene, fix):
    pinned = pinion.pin_(torch.zeros(4, 4)).copy_(scene.x, non_blocking=True)
    pinned.numpy() if fix else pinned.tolist()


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
    del batch
    with scene.side:
        scene.host.to("pinion", non_blocking=True)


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


@racy(FREED)
def allocation_between_a_free_and_the_wait(scene, fix):
    with scene.side:
        scene.x.sum()
    del scene.x
    torch.ones(
        (1 << 18) + 1 if fix else 4, device="pinion"
    )  # large blocks have segments of their own
    scene.main.wait_stream(scene.side)


@racy(RECYCLED)
def new_buffer_filled_on_a_side_stream(scene, fix):
    (scene.x * 2).sum()
    buffer = torch.empty(4, 4, device="pinion")
    if fix:
        scene.side.wait_stream(scene.main)
    with scene.side:
        buffer.copy_(scene.host, non_blocking=True)
    scene.main.wait_stream(scene.side)


@racy(STREAMS)
def read_of_a_grown_tensor(scene, fix):
    scene.x.resize_(100, 4)
    if fix:
        scene.side.wait_stream(scene.main)
    with scene.side:
        scene.x[0].sum()


@racy(STREAMS)
def offloading_a_result_in_a_hook_for_saved_tensors(scene, fix):
    def pack(tensor):
        if fix:
            scene.side.wait_stream(scene.main)
        with scene.side:
            return tensor.to("cpu", non_blocking=True)

    with torch.autograd.graph.saved_tensors_hooks(pack, print):
        scene.y = scene.x.requires_grad_().exp()


@racy(STREAMS)
def work_of_a_dispatch_mode(scene, fix):
    class Summing(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            scene.y = op(*args)
            if fix:
                scene.side.wait_stream(scene.main)
            with scene.side:
                scene.y.sum()
            return scene.y

    with Summing():
        scene.x.exp()


@racy(STREAMS)
def result_of_a_mask(scene, fix):
    scene.y = scene.x[scene.x > 0]  # the host waits for its size, and not for its values
    if fix:
        scene.side.wait_stream(scene.main)
    with scene.side:
        scene.y.sum()


def beside(**uses):
    """Each gets a tensor, and a row that the other stream writes or one that it does not."""
    for name, use in uses.items():

        def program(scene, fix, use=use):
            scene.rows = [torch.tensor([row] * 2, device="pinion") for row in (1, 3 if fix else 1)]
            with scene.side:
                scene.x[scene.rows[0]] = 2
            use(scene.x, scene.rows[1])

        PROGRAMS[name] = program, STREAMS


def two_rows():
    return torch.ones(2, 4, device="pinion")


beside(
    subscript=lambda x, rows: x[rows - 4],
    subscript_of_a_transpose=lambda x, rows: x.t()[1:, rows],
    assignment_to_elements=lambda x, rows: x.__setitem__((rows, rows), two_rows()[:, 0]),
    index_select=lambda x, rows: x.index_select(0, rows.int()),
    index_add=lambda x, rows: x.index_add_(0, rows, two_rows()),
    index_copy=lambda x, rows: x.index_copy_(-2, rows, two_rows()),
    index_fill=lambda x, rows: x.index_fill_(0, rows, 3),
    gather_elements=lambda x, rows: x.gather(0, rows.expand(3, 2)),
    scatter=lambda x, rows: x.scatter_(0, rows[None], 3),
    scatter_add=lambda x, rows: x.t().scatter_add_(1, rows[None], two_rows()),
    scatter_of_whole_rows=lambda x, rows: x.scatter_add_(0, rows[:, None].expand(2, 4), two_rows()),
    take=lambda x, rows: x.take(rows * 4 + 3),
    mask=lambda x, rows: x[torch.arange(4, device="pinion") == rows[0]],
    embedding=lambda x, rows: torch.nn.functional.embedding(rows, x),
    embedding_bag=lambda x, rows: torch.nn.functional.embedding_bag(rows[None], x),
    sparse_gradient=lambda x, rows: x.add_(
        torch.sparse_coo_tensor(rows[None], two_rows(), (4, 4), check_invariants=False)
    ),
    table_rows=lambda x, rows: pinion.HashTensor([0, 10, 20, 30], x)[rows * 10],
)


def statistics(**updates):
    for name, update in updates.items():

        def program(scene, fix, update=update):
            with scene.side:
                update(scene.x[:2], scene.x[2], scene.x[3], not fix)
            scene.x[2].sum()

        PROGRAMS[name] = program, STREAMS


statistics(
    batch_norm=lambda x, mean, var, trains: torch.nn.functional.batch_norm(
        x, mean, var, training=trains
    ),
    instance_norm=lambda x, mean, var, trains: torch.nn.functional.instance_norm(
        x.t()[None], mean, var, use_input_stats=trains
    ),
    update_stats=lambda x, mean, var, trains: torch.batch_norm_update_stats(
        x, mean if trains else None, var, 0.1
    ),
)


def after_insert(**uses):
    """One stream inserts into a map, and another then uses it."""
    for name, use in uses.items():

        def program(scene, fix, use=use):
            ids = pinion.HashMap([1, 2]).to("pinion")
            ids.reserve(8)
            keys = torch.tensor([3, 4], device="pinion")
            with scene.side:
                ids.insert(keys)
            if fix:
                scene.main.wait_stream(scene.side)
            use(ids, keys)

        PROGRAMS[name] = program, "(?s)Two streams.*a table's change writes"


after_insert(
    map_lookup=lambda ids, keys: ids.find(keys),
    map_insert=lambda ids, keys: ids.insert(keys + 5),
    map_erase=lambda ids, keys: ids.erase(keys),
    map_reserve=lambda ids, keys: ids.reserve(100),
    map_compact=lambda ids, keys: ids.compact(),
    map_keys=lambda ids, keys: ids.keys(),
)
