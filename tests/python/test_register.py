import pytest
import torch
import torch_pinion as pinion
from support import built_library, run_python

pytestmark = pytest.mark.setups("host")


def test_pinion_is_the_accelerator():
    assert torch.accelerator.current_accelerator() == torch.device("pinion")
    assert torch.accelerator.device_count() == torch.pinion.device_count() == 2
    assert torch.ones(1).pinion().is_pinion
    assert torch.pinion.get_device_name(1) == "Pinion host device 1"


def test_a_second_call_must_repeat_the_first():
    pinion.register("host", "pinion", devices=2)
    for other in ({}, {"devices": 2, "strict_lock": True}, {"devices": 2, "name": "other"}):
        with pytest.raises(RuntimeError, match="already"):
            pinion.register(**other)
    assert torch.pinion.device_count() == 2


def test_import_changes_nothing_and_tables_need_no_registration():
    run_python("""
        assert torch._C._get_privateuse1_backend_name() == "privateuseone"
        assert not hasattr(torch, "pinion")
        assert not torch._C._dispatch_has_kernel_for_dispatch_key("aten::view", "PrivateUse1")
        assert set(pinion.pinned_stats().values()) == {0}
        table = pinion.HashTensor([5, 3], [1.0, 2.0])
        assert table[[3]].tolist() == [2.0] and not table.is_pinned()
    """)


@pytest.mark.parametrize(
    "setup",
    [
        "torch.utils.rename_privateuse1_backend('npu'); pinion.register()",
        "pinion.register(name='npu'); pinion.register()",
    ],
)
def test_the_device_takes_the_users_name(setup):
    run_python(
        setup,
        """
        x = torch.ones(2, device="npu", requires_grad=True)
        pinion.HashTensor([4, 2], x * 3)[[2]].sum().backward()
        assert x.grad.device == torch.device("npu:0") and x.grad.tolist() == [0, 3]
        assert torch.npu.Stream().device.type == "npu" and not hasattr(torch, "pinion")
        """,
    )


def test_a_failed_call_says_why_and_changes_nothing():
    future, minimal = (built_library(f"test_driver_{name}") for name in ("future", "minimal"))
    run_python(f"""
        for arguments, error, message in [
            (dict(driver="nonesuch"), ValueError, "no built-in driver named 'nonesuch'.*'host'"),
            (dict(driver="/no/such.so"), RuntimeError, "/no/such.so.*No such file"),
            (dict(driver=torch._C.__file__), RuntimeError, "not a Pinion driver"),
            (dict(driver=torch.__file__), RuntimeError, "cannot use the driver"),
            (dict(driver={future!r}), RuntimeError, "version 99.3.*Rebuild"),
            (dict(driver="sim", memory="lots"), ValueError, "a number of bytes"),
            (dict(driver={minimal!r}, devices=2), RuntimeError, "has 1 device"),
            (dict(driver=None), TypeError, "name or a path"),
            (dict(colour="red"), ValueError, "unknown option 'colour'"),
            (dict(devices=0), ValueError, "from 1 to 16"),
            (dict(device_memory_limit=-1), ValueError, "device_memory_limit"),
            (dict(pinned_memory_limit="1G"), TypeError, "pinned_memory_limit"),
            *((dict(name=name), ValueError, "cannot name") for name in ["cpu", "nn", "a1", ""]),
        ]:
            with pytest.raises(error, match=message):
                pinion.register(**arguments)
            assert torch._C._get_privateuse1_backend_name() == "privateuseone"
        pinion.register()
        assert torch.ones(2, device="pinion").sum().item() == 2
    """)


@pytest.mark.parametrize("variant", ["minimal", "addressable"])
def test_a_driver_with_only_the_required_functions_is_enough(variant):
    run_python(f"""
        pinion.register({built_library("test_driver_" + variant)!r})
        values = pinion.pin_(torch.tensor([1.0, 2.0]))
        with torch.pinion.stream(torch.pinion.Stream()):
            leaf = values.to("pinion", non_blocking=True).requires_grad_()
            rows = pinion.HashTensor([9, 7], leaf)[[7, 7]]
        rows.square().sum().backward()
        assert leaf.grad.tolist() == [0, 8]
    """)


def test_another_pytorch_version_is_refused_at_import():
    run_python("""
        import importlib
        torch.__version__ = "1.0.0"
        with pytest.raises(ImportError, match="but 1.0.0 is installed. Rebuild"):
            importlib.reload(pinion._version_check)
    """)


def test_watching_an_import_hides_no_other_watcher_or_finder(tmp_path):
    (tmp_path / "elsewhere.py").write_text("seen = []")
    run_python(f"""
        import importlib.machinery, sys
        class Editable:
            def find_spec(name, path, target=None):
                return importlib.machinery.PathFinder.find_spec(name, [{str(tmp_path)!r}])
        sys.meta_path.append(Editable)
        for order in (1, 2):
            pinion._compat.when_imported("elsewhere", lambda m, order=order: m.seen.append(order))
        import elsewhere
        assert elsewhere.seen == [1, 2]
    """)
