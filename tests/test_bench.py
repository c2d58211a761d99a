"""`mlxtune bench-checkpointing`."""

import json

import mlx.core as mx
import pytest

from mlxtune.commands.bench.linear_attention import linear_attention
from tests import tiny
from tests.oracle import error


@pytest.mark.slow
def test_every_method_is_measured_and_a_misfit_is_marked(cli, tmp_path):
    model = tiny.save(tmp_path / "wide", num_hidden_layers=1, intermediate_size=50_000)
    flags = ("--seq-len", 20, 5000, "--tile-tokens", 5000, "--memory-budget", "1.5GB")
    target = tmp_path / "bench.json"
    outputs = ("--json", target, "--plot", tmp_path / "a.svg")
    code, table, _ = cli("bench-checkpointing", "--model", model, *flags, *outputs)
    assert code == 0
    rows = json.loads(target.read_text())["rows"]
    short = {row["method"]: row for row in rows if row["seq_len"] == 20}
    long = {row["method"]: row for row in rows if row["seq_len"] == 5000}
    assert short.keys() >= {"plain", "mlx-lm", "mlxtune"}
    for method, row in short.items():
        assert method == "plain" or row["gradient_error"] < 1e-4
        assert abs(row["growth_bytes_per_step"]) < 8
    assert not long["plain"]["fits"]
    assert "does not fit" in table
    assert ">mlxtune checkpointing</text>" in (tmp_path / "a.svg").read_text()


def test_the_baselines_linear_attention_is_attention():
    inputs = [mx.random.normal((1, heads, 300, 8), key=mx.random.key(heads)) for heads in (4, 2, 2)]

    def pull_back(attention):
        return mx.vjp(lambda *x: attention(*x, scale=0.3, mask="causal"), inputs, inputs[:1])

    expected = pull_back(mx.fast.scaled_dot_product_attention)
    assert error(pull_back(linear_attention), expected) < 1e-5
