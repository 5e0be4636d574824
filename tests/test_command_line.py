import dataclasses
import json

import jax
import pytest

import jax_ops
from jax_ops import _self_check, bench
from jax_ops.__main__ import main
from tests.contract.operations import ENTRIES

pytestmark = pytest.mark.host


@pytest.fixture(autouse=True)
def _as_a_user_runs_it():
    with jax.enable_x64(False):
        yield


@pytest.fixture
def small_case(monkeypatch):
    monkeypatch.setattr(bench.measure, "ceilings", lambda _: bench.measure.Ceilings(1e9, 1e9))
    case = bench.norm.row_case("layer_norm + gradient", 4096, 64, "float32")
    monkeypatch.setitem(bench.FAMILIES, "norm", lambda _: [case])
    return case


def test_the_self_check_runs_every_kernel(capsys):
    assert main([]) == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert {line[0] for line in lines if line[1] == "kernel"} == {e.function_name for e in ENTRIES}


def test_the_self_check_fails_on_a_mismatch(monkeypatch, capsys):
    monkeypatch.setattr(jax_ops, "rms_norm", jax_ops.layer_norm)
    assert _self_check.run() == 1
    assert "MISMATCH" in capsys.readouterr().out


def test_the_benchmark_writes_a_table_json_and_a_chart(small_case, tmp_path, capsys):
    figures, chart = tmp_path / "figures.json", tmp_path / "chart.png"
    assert main(["bench", "norm", "--json", str(figures), "--plot", str(chart)]) == 0
    assert small_case.name in capsys.readouterr().out
    (case,) = json.loads(figures.read_text())["cases"]
    assert case["seconds"] > 0
    assert case["floor_seconds"] == pytest.approx(5 * 4096 * 4 / 1e9)
    assert chart.read_bytes().startswith(b"\x89PNG")


def test_the_benchmark_refuses_to_time_a_wrong_result(small_case, monkeypatch, capsys):
    wrong = dataclasses.replace(small_case, ours=lambda g, *rest: small_case.ours(2 * g, *rest))
    monkeypatch.setitem(bench.FAMILIES, "norm", lambda _: [wrong])
    assert main(["bench", "norm"]) == 1
    assert "differ from plain JAX" in capsys.readouterr().err


@pytest.mark.parametrize("on_cpu", [False, True])
@pytest.mark.parametrize("family", bench.FAMILIES)
def test_every_case_races_the_same_types(family, on_cpu):
    for case in bench.FAMILIES[family](bench.Scale(on_cpu, quick=False)):
        types = jax.eval_shape(case.prepare, *case.inputs)
        ours, xla = (jax.eval_shape(f, *types) for f in (case.ours, case.xla or case.ours))
        assert [a.shape for a in jax.tree.leaves(ours)] == [a.shape for a in jax.tree.leaves(xla)]
        assert all(
            a.dtype == b.dtype or a.dtype.kind == "i"
            for a, b in zip(*map(jax.tree.leaves, (ours, xla)), strict=True)
        ), case.name


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["norms"], "no family named norms"),
        (["--match", "nothing"], "no case has"),
        (["--json", "missing/figures.json"], "a folder that exists"),
        (["--plot", "chart.txt"], ".png"),
    ],
)
def test_bad_arguments_are_refused_before_any_timing(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", *arguments])
    assert message in capsys.readouterr().err
