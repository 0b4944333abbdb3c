"""Tables beside threads, forks, queues and shared memory. Each test has a process of its own."""

import pytest
from support import IN_CHILD, run_python

pytestmark = pytest.mark.setups("unregistered")

PRELUDE = (
    IN_CHILD
    + """
import contextlib, pickle, random, threading, time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler
from torch_pinion import HashMap, HashTensor
torch.set_num_threads(1)
signal.alarm(200)

def sent(table):
    return pickle.loads(ForkingPickler.dumps(table))

@contextlib.contextmanager
def repeating(*actions):
    done = threading.Event()
    def repeat(action):
        while not done.is_set():
            action()
    with ThreadPoolExecutor(len(actions)) as pool:
        running = [pool.submit(repeat, action) for action in actions]
        try:
            yield
        finally:
            done.set()
        for each in running:
            each.result()
"""
)


@pytest.mark.parametrize("key", ["n * 7", "f'key {n}'"])
def test_threads_forks_and_sharing_agree_with_dict(key):
    """Every view of the map must be one of the states that the writer's model went through."""
    run_python(
        PRELUDE,
        f"KEYS = [{key} for n in range(400)]",
        """
        rng, choices = random.Random(0), random.Random(1)
        table, model, used = HashMap(KEYS[:1]), {KEYS[0]: 0}, 1
        states = {tuple(model.items())}

        def change():
            global model, used
            keys = rng.sample(KEYS[1:], 60)
            action = rng.choice(["insert", "insert", "erase", "erase", "compact"])
            if action == "insert":
                for key in keys:
                    used += model.setdefault(key, used) == used
            elif action == "erase":
                model = {key: row for key, row in model.items() if key not in keys}
            else:
                model, used = {key: row for row, key in enumerate(model)}, len(model)
            states.add(tuple(model.items()))
            table.compact() if action == "compact" else getattr(table, action)(keys)

        def look():
            assert table.find(KEYS)[0] == 0

        def check(view, knows_every_state=True):
            items = tuple(view.items())
            assert (items in states or not knows_every_state) and len(view) == len(items)
            assert view.find(KEYS).tolist() == [dict(items).get(key, -1) for key in KEYS]

        def check_own_copy(view, knows_every_state=True):
            "The owner of a shared map goes on to states that a forked child never hears of."
            view.erase([])  # takes a private copy, if the map is shared
            check(view, knows_every_state)
            check(pickle.loads(pickle.dumps(view)), knows_every_state)  # validates every slot
            assert view.pop(KEYS[0]) == 0

        for was_shared in (False, True):
            with repeating(change, look):
                if was_shared:
                    table.share_memory_()
                for _ in range(40):
                    match choices.randrange(4):
                        case 0:
                            assert succeeds_in_child(lambda: check_own_copy(table, not was_shared))
                        case 1:
                            check_own_copy(sent(table))
                        case 2:
                            check(pickle.loads(pickle.dumps(table)))
                        case 3:
                            check(table.copy())
            assert dict(table.items()) == model
            assert table.is_shared() or not was_shared
        """,
    )


@pytest.mark.parametrize("strategy", ["file_descriptor", "file_system"])
def test_no_memory_moves_under_a_lookup(strategy):
    run_python(
        PRELUDE,
        f"torch.multiprocessing.set_sharing_strategy({strategy!r})",
        """
        rows = torch.arange(1_500_000)  # large enough that freeing it unmaps it
        for share in (lambda table: table.share_memory_(), sent):
            for table in (HashMap(rows * 7), HashTensor(rows * 7, rows.expand(4, -1).t().clone())):
                find = table.find if isinstance(table, HashMap) else lambda keys: table[keys][:, 3]
                def look():
                    assert find(rows * 7).equal(rows)
                with repeating(look, look):
                    time.sleep(0.02)
                    assert share(table).is_shared()
                assert table.is_shared()
        """,
    )


def test_a_map_that_was_sent_or_saved_keeps_its_contents():
    run_python(
        PRELUDE,
        """
        class Vocabulary(HashMap):
            pass

        table = Vocabulary([1, 2], capacity=9)
        received, (load, arguments) = sent(table), table.__reduce__()
        table.insert(3)
        table.erase(1)
        assert type(received) is Vocabulary
        assert list(received) == list(load(*arguments)) == [1, 2]
        received.insert(4)
        assert list(table) == [2, 3]
        """,
    )


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_compiled_changes_take_turns_with_forks_and_leave_the_owner_alone(backend):
    run_python(
        PRELUDE,
        f"compiled = lambda function: torch.compile(function, backend={backend!r}, fullgraph=True)",
        """
        erase = compiled(lambda table, keys: (table.erase(keys), table.find(keys)))
        insert = compiled(lambda table, keys: table.insert(keys))
        keys = torch.arange(200_000)
        table = HashMap(keys)
        erase(table, keys), table.compact(), table.reserve(len(keys)), insert(table, keys)

        def change():
            erase(table, keys), table.compact(), insert(table, keys)

        def is_whole(view):
            assert view.contains(keys).sum() == len(view) in (0, len(keys))

        with repeating(change):
            for _ in range(10):
                assert succeeds_in_child(lambda: is_whole(table))
                is_whole(sent(table))

        def erase_in_worker():
            present, rows = erase(table, keys)
            assert present.all() and (rows == -1).all() and len(table) == 0

        table.share_memory_()
        assert succeeds_in_child(erase_in_worker)
        assert table.contains(keys).all()
        """,
    )


def test_a_fork_beside_a_training_embedding_sees_a_row_for_every_id():
    run_python(
        PRELUDE,
        """
        embedding = pinion.nn.HashEmbedding(4)

        def use():
            assert len(embedding.keys()) == embedding.num_embeddings
            assert embedding([-1]).shape == (1, 4)

        # Not from PyTorch's generator, whose lock a fork does not wait for.
        with repeating(lambda: embedding(random.sample(range(2**40), 500))):
            for _ in range(20):
                assert succeeds_in_child(use)
        """,
    )


def test_a_pinned_table_stays_pinned_when_it_is_shared_and_as_it_grows():
    run_python(
        PRELUDE,
        """
        before = pinion.pinned_stats()["requested_bytes"]
        tables = [pinion.pin_(HashMap(["a"]).share_memory_()), pinion.pin_(HashMap(["a"]))]
        tables.append(pinion.pin_(HashMap(["a"])).share_memory_())
        for table, shared in zip(tables, (True, False, True)):
            table.insert([str(n) for n in range(999)])
            assert (pinion.is_pinned(table), table.is_shared()) == (True, shared)
            assert not pinion.is_pinned(pinion.unpin_(table))
        assert pinion.pinned_stats()["requested_bytes"] == before
        assert pinion.is_pinned(pinion.pin_(HashTensor([1], [2.0])).share_memory_())
        """,
    )
