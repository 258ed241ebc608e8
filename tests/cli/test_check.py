import json

import pytest

from lmc.ops import attention, local_attention
from lmc.training import check
from tests.test_interface import assert_listed, keys


@pytest.fixture(autouse=True)
def small(monkeypatch):
    monkeypatch.setattr(check, "ON_CPU", check.Size(1, 2, 12, 16, 1, 50))
    monkeypatch.setattr(check.jax, "device_count", lambda: 2)
    monkeypatch.setitem(check.COMMON, "mesh.data", 1)


@pytest.mark.slow
def test_check_reports_each_kernel_and_trains_both_models(command):
    status, out, err = command("check", "--json")
    assert status == 0, err
    report = json.loads(out)
    chosen = {row["op"]: row["name"] for row in report["kernels"] if row["chosen"]}
    assert chosen == {
        "attention": "blockwise",
        "latent_attention": "blockwise",
        "experts": "tiled",
        "exchange": "gather",
    }
    assert {"plain", "batched"} < {row["name"] for row in report["kernels"]}
    assert all(row["error"] < 1e-5 and row["seconds"] > 0 for row in report["kernels"])
    assert [row["name"] for row in report["workloads"]] == ["dense", "moe"]
    assert all(row["tokens_per_second"] > 0 and row["peak_bytes"] > 0 for row in report["workloads"])
    del report["versions"]
    assert_listed(set(keys(report, "check")), "output-keys.txt", "check.")


@pytest.mark.slow
def test_a_wrong_kernel_shows_in_the_table_and_the_status(command, monkeypatch):
    def unscaled(q, k, v, mask, scale):
        return local_attention.plain(q, k, v, mask, scale=1.0)

    monkeypatch.setitem(attention.KERNELS, "plain", unscaled)
    status, out, _ = command("check")
    wrong = [line.split("|")[2].strip() for line in out.splitlines() if "WRONG: it differs" in line]
    assert status == 1 and wrong == ["plain", "plain"] and out.count("| trains") == 2
