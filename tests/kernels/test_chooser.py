"""The choice of Hopper's tiles, and the commands that fit it."""

import csv
import json
import random
import statistics
from pathlib import Path

import pytest
import torch

from mxfp4mm import Gate
from mxfp4mm.bench import saved_timings
from mxfp4mm.cli import fit
from mxfp4mm.cli import main as cli
from mxfp4mm.kernels import dispatch, hopper
from mxfp4mm.kernels.common.problem import Problem
from mxfp4mm.kernels.common.repacking import served_layout
from mxfp4mm.kernels.hopper.common.launch import SHARED_BYTES
from mxfp4mm.kernels.hopper.heuristics import candidates
from mxfp4mm.kernels.hopper.heuristics.estimate import COSTS, estimate
from mxfp4mm.kernels.hopper.heuristics.experts import KINDS, choose_kind
from mxfp4mm.kernels.moe.problem import Mixture
from mxfp4mm.serving.rounding import as_served

from ..support.paths import card_with, needs_hopper

TIMINGS = Path(__file__).parents[2] / "tuning"
HEAD = "m,n,k,bits,kernel,microseconds,block_m,block_n,warps,ctas,pdl\n"


@pytest.fixture
def _on_an_h100(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # Its size then stands in.


@pytest.mark.usefixtures("_on_an_h100")
def test_the_costs_are_what_the_saved_timings_give(capsys):
    fitted = "h100", "h200-repacked", "h100-heights", "h200-heights", "h200-fused"
    assert cli.main(["fit", *(str(TIMINGS / f"{name}.csv") for name in fitted)]) == 0
    costs, timings = json.loads(capsys.readouterr().out), saved_timings.read(TIMINGS / "h100.csv")
    assert {name: set(of_kernel) for name, of_kernel in costs.items()} == {name: set(COSTS[name]) for name in COSTS}
    for problem, config, _ in timings[::50]:
        assert estimate(config, problem, costs) == pytest.approx(estimate(config, problem), rel=0.02)


@pytest.mark.usefixtures("_on_an_h100")
@pytest.mark.parametrize("name", ["h100-unseen", "h100-repacked", "h200"])
def test_the_choice_is_good_on_timings_that_it_was_not_fitted_to(name):
    assert statistics.geometric_mean(map(fit.loss, fit.read_races(TIMINGS / f"{name}.csv"))) < 1.03


def test_a_pick_is_not_held_against_the_times_of_another_card(tmp_path, capsys):
    files = [tmp_path / "slow.csv", tmp_path / "fast.csv"]
    for file, time in zip(files, (4, 2), strict=True):
        file.write_text(f"{HEAD}8,64,512,4,direct,{time},8,16,8,2,0")
    assert cli.main(["fit", "--check", *map(str, files)]) == 0
    assert [cell.strip() for cell in capsys.readouterr().out.strip().split("|")[-5:-2]] == ["2", "1.000", "1.000"]


@pytest.mark.parametrize(
    ("changes", "is_chosen"),
    [
        ({}, True),
        ({"m": 17}, True),
        ({"m": 16}, False),
        ({"m": 33}, False),
        ({"n": 16384, "width": 16384}, False),
        ({"k": 3072}, False),
        ({"layout": "nibbles"}, False),
    ],
    ids=str,
)
def test_only_large_repacked_layers_get_short_wide_tiles(changes, is_chosen):
    with card_with(132):
        config = hopper.choose(
            Problem(32, 34816, 5120, 34816, activation_bits=16, layout="repacked")._replace(**changes)
        )
    assert ((config.block_m, config.block_n) == (32, 128)) == is_chosen


@pytest.mark.parametrize(("m", "block_m"), [(256, 88), (320, 112), (384, 128), (448, 160), (512, 176)])
def test_a_size_inside_its_octave_gets_the_height_that_fills_the_card(m, block_m):
    with card_with(132):
        assert hopper.choose(Problem(m, 5120, 5120, 5120, activation_bits=16, layout="repacked")).block_m == block_m


@pytest.mark.parametrize(
    ("shape", "bits", "tile"),
    [
        ((448, 6144, 4096), 16, (112, 192)),
        ((96, 37888, 3584), 16, (96, 192)),
        ((80, 4608, 3584), 16, (80, 128)),
        ((768, 4096, 4096), 8, (192, 128)),
    ],
    ids=str,
)
def test_tiles_between_the_powers_of_two_are_chosen_where_they_were_much_faster(shape, bits, tile):
    with card_with(132):
        config = hopper.choose(
            Problem(*shape, shape[1], activation_bits=bits, layout=served_layout(bits, torch.bfloat16))
        )
    assert (config.block_m, config.block_n) == tile


@pytest.mark.parametrize(("bits", "layout"), [(8, "nibbles"), (16, "nibbles"), (16, "repacked")])
@pytest.mark.parametrize(("n", "k"), [(5120, 2880), (4096, 4096), (2880, 4096)])
def test_one_wave_of_staged_tiles_cannot_crowd_on_fewer_sms(n, k, bits, layout):
    with card_with(132):
        for m in (48, 80, 96, 160, 192, 320, 384):
            problem = Problem(m, n, k, n, activation_bits=bits, layout=layout)
            for config in hopper.ranked(problem):
                if isinstance(config, hopper.HopperStaged) and config.work(problem).work_tiles <= 132:
                    assert 2 * config.tiling(problem).shared_bytes > SHARED_BYTES, (m, config)


def _timed_experts(card):
    with (TIMINGS / f"experts-{card}.csv").open() as file:
        for row in csv.DictReader(line for line in file if not line.startswith("#")):
            sizes = {name: int(row[name]) for name in row.keys() & set(Mixture._fields) - {"format"}}
            times = {name: float(row[name]) for name in (*KINDS, "chosen_unrounded") if row[name]}
            yield Mixture(**sizes, all_experts=sizes["experts"], gate=Gate(), interleaved=False), times


@pytest.mark.parametrize("card", ["h100", "h200"])
def test_the_kind_of_plan_for_experts_is_near_the_fastest_that_was_timed(card):
    losses = [
        times[choose_kind(mixture)] / min(times[kind] for kind in times.keys() & KINDS)
        for mixture, times in _timed_experts(card)
    ]
    assert statistics.geometric_mean(losses) < 1.01
    assert max(losses) < 1.17


@pytest.mark.parametrize(
    ("experts", "hidden", "inner", "rows", "spans"),
    [
        (8, 4096, 14336, 16, (3, 2)),
        (8, 4096, 14336, 256, (3, 3)),
        (32, 2880, 2880, 16, (3, 3)),
        (256, 4096, 512, 16, (3, 6)),
        (32, 2048, 768, 16, (3, 4)),
        (2, 1024, 1024, 64, (1, 1)),
    ],
)
def test_items_are_narrowed_only_to_fill_the_card(experts, hidden, inner, rows, spans):
    with card_with(132):
        config = hopper.choose_experts(Mixture(experts * rows, 1, experts, experts, hidden, inner, Gate(), False))
    assert (config.up.span, config.down.span) == spans


@pytest.mark.parametrize(
    ("changes", "splits"),
    [
        ({}, 2),
        ({"activation_bits": 8}, 2),
        ({"inner": 2048}, 1),
        ({"tokens": 1024}, 1),
        ({"capacity": 128}, 1),
        ({"is_adapted": True}, 1),
        ({"dtype": torch.float16}, 1),
        ({"tokens": 2048, "all_experts": 512}, 2),
        ({"tokens": 2049, "all_experts": 512}, 1),
    ],
    ids=str,
)
def test_only_a_long_k_of_few_items_is_split_and_only_where_the_last_launch_adds_it(changes, splits):
    with card_with(132):
        config = hopper.choose_experts(Mixture(128, 4, 32, 32, 2880, 2880, Gate(), False)._replace(**changes))
    assert (config.up.splits, config.down.splits) == (1, splits)


@pytest.mark.parametrize(
    ("changes", "tiles"),
    [
        ({}, (16, 32, 1)),
        ({"tokens": 2}, (8, 32, 2)),
        ({"tokens": 3}, (8, 64, 2)),
        ({"tokens": 2, "inner": 2048}, (16, 64, 1)),
        ({"tokens": 2, "top_k": 9}, (16, 64, 1)),
        ({"tokens": 5, "experts": 64}, None),
        ({"top_k": 17}, None),
        ({"hidden": 2880, "inner": 2880}, None),
        ({"is_adapted": True}, None),
        ({"capacity": 1}, None),
    ],
    ids=str,
)
def test_the_down_multiply_adds_the_results_only_in_one_even_wave(changes, tiles):
    with card_with(132):
        down = hopper.choose_experts(Mixture(1, 6, 256, 256, 4096, 512, Gate(), False)._replace(**changes)).down
    assert ((down.warps, down.block_n, down.ctas) if down.combines else None) == tiles


@pytest.mark.parametrize(("card", "mean_loss"), [("h100", 1.008), ("h200", 1.004)])
def test_a_server_rounds_to_8_bits_where_that_was_faster(card, mean_loss):
    losses = []
    for mixture, times in _timed_experts(card):
        if unrounded := times.get("chosen_unrounded"):
            served = times[choose_kind(mixture)] if as_served(mixture) == mixture else unrounded
            losses.append(served / min(times.values()))
    assert statistics.geometric_mean(losses) < mean_loss
    assert max(losses) < 1.1


@pytest.mark.usefixtures("_on_an_h100")
def test_fitting_follows_the_timings():
    races = [race for race in fit.read_races(TIMINGS / "h100.csv") if race[0].problem.activation_bits == 8]
    costs = fit.fit([[timed._replace(microseconds=2 * timed.microseconds) for timed in race] for race in races])
    problem, config, _ = races[0][0]
    assert estimate(config, problem, costs) == pytest.approx(2 * estimate(config, problem), rel=0.02)
    assert costs["skinny, 16 bits"] == COSTS["skinny, 16 bits"]


def test_timings_survive_a_spreadsheet_and_being_joined(tmp_path):
    timings = saved_timings.read(TIMINGS / "h100.csv")[::100]
    (tmp_path / "saved.csv").write_text(
        saved_timings.as_csv(timings, {"device": "a, card"}) * 2 + ",,,,,,\n", "utf-8-sig", newline="\r\n"
    )
    assert saved_timings.read(tmp_path / "saved.csv") == timings * 2


def test_timings_that_version_0_2_saved_still_open(tmp_path):
    (tmp_path / "old.csv").write_text(
        "m,n,k,bits,kernel,fields,microseconds\n16,34816,5120,16,staged,16 64 1 8 3 0 1,40\n"
        "8,64,512,4,direct,8 16 8 0 2 1,5\n8,64,512,16,direct,8 16 8 32 2 1,4"
    )
    configs = [timed.config for timed in saved_timings.read(tmp_path / "old.csv")]
    assert configs == [hopper.HopperStaged(16, 64, 1, 8, 3, last_wave=True), hopper.HopperDirect(8, 16, 8, 2, True)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (HEAD, "holds no timings"),
        (HEAD.replace(",", ";"), "line 1: .* no such header"),
        (HEAD + "8,64,64,4,direct,nan,8,16,8,2,1", "line 2: nan is not a time"),
        (HEAD + "8,64,64,4,direct,1.5,8,16", "line 2: it has 8 values"),
        (HEAD + "8,64,64,4,direct,1.5,8,16,,2,1", "line 2: .* warps=''"),
        (HEAD + "8,64,64,4,direct,1.5,8,0,8,2,1", "line 2: .* block_n='0'"),
        (HEAD + "8,64,64,8,direct,1.5,8,16,8,2,1", "line 2: there is no direct kernel for 8 bits"),
        (HEAD + "8,64,65,4,direct,1.5,8,16,8,2,1", "line 2: K must be"),
    ],
)
def test_bad_timings_are_refused(tmp_path, text, cause):
    (tmp_path / "bad.csv").write_text(text)
    with pytest.raises(cli.InputError, match=cause):
        saved_timings.read(tmp_path / "bad.csv")


def _kernels(layer, sizes):
    return {hopper.choose(problem).kernel(problem) for problem in (layer._replace(m=m) for m in sizes)}


@pytest.mark.parametrize(("bits", "layout"), [(4, "nibbles"), (8, "nibbles"), (16, "nibbles"), (16, "repacked")])
@pytest.mark.parametrize(("n", "k"), [(5120, 17408), (34816, 5120), (2880, 2880), (6144, 4096), (64, 64)])
def test_warming_compiles_every_kernel_that_serving_needs(n, k, bits, layout):
    layer = Problem(1, n, k, n, activation_bits=bits, layout=layout)
    warmed = _kernels(layer, dispatch.warming_rows(3000))
    assert _kernels(layer, [*range(1, 300), *range(300, 3001, 27)]) <= warmed
    assert len(warmed) <= (13 if bits == 4 else 20)


@pytest.mark.parametrize("sms", [16, 78, 114, 132])
def test_any_layer_on_any_card_gets_a_kernel_that_was_warmed(sms):
    draw = random.Random(sms)
    with card_with(sms):
        for _ in range(12):
            n, k = (64 * draw.randint(1, 2 ** draw.randint(0, 8)) for _ in "nk")
            bits, layout = draw.choice([(8, "nibbles"), (16, "nibbles"), (16, "repacked")])
            layer = Problem(1, n, k, n, activation_bits=bits, layout=layout)
            assert _kernels(layer, range(33, 1100, 16)) <= _kernels(layer, dispatch.warming_rows(1100)), layer


@pytest.mark.gpu
@needs_hopper
@pytest.mark.parametrize("bits", [4, 16])
def test_a_sweep_saves_what_fit_reads_and_overwrites_nothing(tmp_path, capsys, bits):
    file = tmp_path / "new.csv"
    arguments = ["sweep", "16,2048,2048", "--configs", "2", "--activation-bits", str(bits), "--save", str(file)]
    assert [cli.main(arguments), cli.main(arguments), cli.main(["fit", "--check", str(file)])] == [0, 2, 0]
    assert len(saved_timings.read(file)) == 2
    assert "exists" in capsys.readouterr().err


@pytest.mark.parametrize("sms", [16, 78, 114, 132])
def test_every_layer_has_a_skinny_config_that_fits_on_any_card(monkeypatch, sms):
    monkeypatch.setattr(candidates, "sm_count", lambda: sms)
    draw = random.Random(sms)
    for _ in range(300):
        m, n, k = draw.randint(1, 16), *(64 * draw.randint(1, 2 ** draw.randint(0, 13)) for _ in "nk")
        configs = candidates.candidates(Problem(m, n, k, n, activation_bits=16))
        assert configs, (m, n, k)
        assert all(config.fits and config.block_n <= n for config in configs)
