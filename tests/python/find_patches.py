"""Prints as JSON what each of several steps changes in other libraries' modules and classes."""

import functools
import gc
import importlib
import inspect
import json
import sys
import types

import torch
import torch._dynamo
import torch.distributed as dist
import torch.distributed.checkpoint
import torch.utils.cpp_extension

CONTAINERS = (dict, list, set)
LIBRARIES = (
    "accelerate",
    "torch",
    "triton",
    "lightning",
    "transformers",
    "multiprocessing",
    "sys",
    "os",
    "numpy",
)


def add_module(name, **members):
    vars(sys.modules.setdefault(name, types.ModuleType(name))).update(members)


def add_optional_libraries():
    """Stand-ins for the parts that Pinion patches."""

    class Registry(dict):
        register = dict.__setitem__

    def class_in(module, name, **members):
        return {name: type(name, (), {"__module__": module, **members})}

    methods = {"_choose_strategy": print, "_check_and_init_precision": print}
    for root, module, connector, registry in (
        (
            "lightning.pytorch",
            "trainer.connectors.accelerator_connector",
            "_AcceleratorConnector",
            "AcceleratorRegistry",
        ),
        ("lightning.fabric", "connector", "_Connector", "ACCELERATOR_REGISTRY"),
    ):
        name = f"{root}.{module}"
        add_module(f"{root}.accelerators", Accelerator=object)
        add_module(name, **class_in(name, connector, **methods), **{registry: Registry()})
    name = "lightning.pytorch.callbacks"
    add_module(
        name,
        **class_in(name, "WeightAveraging", _swap_models=print, _copy_average_to_current=print),
        **class_in(
            name, "StochasticWeightAveraging", update_parameters=print, transfer_weights=print
        ),
    )
    name = "lightning.pytorch.strategies"
    add_module(name, **class_in(name, "Strategy", save_checkpoint=print))
    name = "lightning.fabric.strategies"
    add_module(name, **class_in(name, "Strategy", _convert_stateful_objects_in_state=print))
    add_module("accelerate.accelerator", save=print)
    add_module("accelerate.checkpointing", save=print, load_model=print)
    name = "transformers.training_args"
    add_module(name, **class_in(name, "TrainingArguments", device=property(print)))
    sys.modules[name].is_torch_bf16_gpu_available = print
    name = "transformers.trainer"
    add_module(name, **class_in(name, "Trainer", _save_rng_state=print, _load_rng_state=print))
    name = "triton.runtime.jit"
    if importlib.util.find_spec("triton") is None:  # a CPU build of PyTorch
        add_module(name, **class_in(name, "KernelInterface", __getitem__=print))


def attributes():
    """Each attribute of the modules and classes that are not Pinion's, with a container's items."""
    owners = {}
    for name, module in list(sys.modules.items()):
        if issubclass(type(module), types.ModuleType) and name.startswith(LIBRARIES):
            owners[id(module)] = name, module
            for each in vars(module).values():
                if issubclass(type(each), type) and id(each) not in owners:
                    owners[id(each)] = f"{each.__module__}.{each.__qualname__}", each
    return {
        (identity, key): (name, value, items_of(value))
        for identity, (name, owner) in owners.items()
        if "pinion" not in name
        for key, value in vars(owner).items()
    }


def items_of(value):
    """A decorator's wrapper contains its function."""
    if type(value) is types.FunctionType and "__wrapped__" in vars(value):
        return gc.get_referents(*value.__closure__ or ())
    if not issubclass(type(value), CONTAINERS):
        return ()
    # A subclass's own methods may import modules, as those of transformers' mappings do.
    return [*dict.keys(value), *dict.values(value)] if isinstance(value, dict) else [*value]


def is_pinions(value):
    value = value.func if type(value) is functools.partial else value
    value = value.fget if type(value) is property else value
    value = value.__func__ if type(value) in (staticmethod, classmethod) else value
    if type(value) is types.FunctionType:  # functools.wraps() copies __module__
        return "torch_pinion" in value.__code__.co_filename
    return "torch_pinion" in str(
        (value if issubclass(type(value), type) else type(value)).__module__
    )


def is_pytorchs_own(value):
    """`rename_privateuse1_backend` replaces the `__repr__` of two enums."""
    return type(value).__name__ == "instancemethod"


def changes(before, after):
    for place, (owner, value, items) in after.items():
        _, old, old_items = before.get(place, (owner, None, ()))
        known = {*map(id, old_items)} if items else ()
        added = [each for each in items if id(each) not in known]
        is_replaced = value is not old and (
            is_pinions(value) or (callable(old) and not is_pytorchs_own(old))
        )
        gains_a_method = type(old) is list and any(map(inspect.isfunction, added))
        if is_replaced or gains_a_method or any(map(is_pinions, added)):
            yield f"{owner}.{place[1]}"


def pinion():
    return importlib.import_module("torch_pinion")


def compile_an_embedding():
    embedding = pinion().nn.HashEmbedding(2)
    torch.compile(lambda ids: embedding(ids) + 1, backend="eager")([1])


STEPS = {
    "On import": pinion,
    "On `register()`": lambda: pinion().register(),
    "When the first embedding is made": lambda: pinion().nn.HashEmbedding(2),
    "When an embedding is first compiled in training mode": compile_an_embedding,
    "When the first sharded embedding is made": lambda: pinion().distributed.ShardedHashEmbedding(
        2
    ),
    "When `pinion.pyg` is first used": lambda: importlib.import_module("torch_pinion.pyg"),
    "On `as_cuda()`": lambda: pinion().as_cuda(),
}

if __name__ == "__main__":
    torch.cuda.is_available = lambda: False  # as_cuda() refuses to hide a GPU
    vars(torch.jit).setdefault("script", lambda code: code)  # PyG 2.8 calls it
    importlib.import_module("torch_geometric.data.lightning")
    add_optional_libraries()
    # PyTorch patches itself in each of these.
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)

    found, state = {}, attributes()
    for name, step in STEPS.items():
        step()
        found[name] = sorted(set(changes(state, state := attributes())))
    dist.destroy_process_group()
    print(json.dumps(found))
