"""On gfx950, `custom_kernel` lets the card choose among a shape's candidates."""

import contextlib
from unittest import mock

import pytest
import torch

from mxfp4mm import ops, submission
from mxfp4mm.submission import GFX950_TABLE, Aiter, Gfx950, Portable

from ..support.inputs import assert_right, varied
from ..support.paths import dispatching, needs_runner_triton
from ..support.simulator.device import SimulatedGpu

SHAPE = (3, 64, 256)
FIRST, SECOND, THIRD = Gfx950(16, 1, 2, 1), Gfx950(16, 2, 1, 2), Portable(16, 64, 256, 4, 1, True, True)


@contextlib.contextmanager
def _contest(times, free_bytes=2**40, edit=None, **replacements):
    """Three candidates in the simulator, which has no clock: `times` stands in for one."""
    clock = mock.Mock(side_effect=lambda plans, _: [times[eval(plan.path)] for plan in plans])
    tables = {"GFX950_TABLE": {SHAPE: FIRST}, "_GFX950_RIVALS": {SHAPE: (SECOND, THIRD)}}
    with (
        dispatching(_cold_times=clock, **tables, **replacements),
        mock.patch.object(torch.cuda, "mem_get_info", return_value=(free_bytes, 2**40)),
        SimulatedGpu(edit=edit).running(submission),
    ):
        yield clock


def _chosen(data):
    assert_right(data, submission.custom_kernel(data))
    return submission.plan_for(data[0], *data[3:], race=True)


@needs_runner_triton
@pytest.mark.parametrize(("second", "third", "winner"), [(9.8, 9.9, FIRST), (9.6, 11, SECOND), (9.6, 9.5, THIRD)])
def test_the_first_stays_unless_another_wins_by_three_percent(second, third, winner):
    with _contest({FIRST: 10, SECOND: second, THIRD: third}) as clock:
        assert _chosen(varied(*SHAPE)).path == _chosen(varied(*SHAPE, 1)).path == f"{winner}, chosen in a race of 3"
    clock.assert_called_once()


@needs_runner_triton
def test_a_wrong_candidate_cannot_win():
    def spoil_third(launch, lines):
        hardware = launch.name == "_portable_kernel" and any("v_cvt_scalef32" in line for line in lines)
        return [line.replace("op_sel:[0,0,1,0]", "op_sel:[0,0,0,1]") for line in lines] if hardware else lines

    with _contest({FIRST: 10, SECOND: 9, THIRD: 1}, edit=spoil_third), pytest.warns(UserWarning, match="differs"):
        plan = _chosen(varied(*SHAPE))
    assert plan.path.startswith(str(SECOND))
    assert plan.fallback.startswith(str(THIRD))


@needs_runner_triton
@pytest.mark.parametrize(("switch", "free_bytes"), [("0", 2**40), ("1", 2**30)])
def test_no_race_when_switched_off_or_memory_is_short(monkeypatch, switch, free_bytes):
    monkeypatch.setenv("MXFP4MM_RACE", switch)
    with _contest({}, free_bytes) as clock:
        assert _chosen(varied(*SHAPE)).path == str(FIRST)
    clock.assert_not_called()


@needs_runner_triton
def test_the_race_waits_for_the_end_of_a_capture_and_the_library_never_gets_its_winner():
    data, capturing = varied(*SHAPE), mock.Mock(return_value=False)
    with _contest({FIRST: 10, SECOND: 1, THIRD: 10}, _is_capturing=capturing) as clock:
        assert_right(data, ops.dense._matmul(data[0], *data[3:]))  # The simulator cannot see into the operator.
        capturing.return_value = True
        assert _chosen(data).path == str(FIRST)
        clock.assert_not_called()
        capturing.return_value = False
        assert _chosen(data).path.startswith(str(SECOND))
        assert submission.plan_for(data[0], *data[3:]).path == str(FIRST)


@pytest.mark.parametrize("shape", GFX950_TABLE, ids=str)
def test_up_to_four_candidates_of_different_kinds(shape):
    candidates = submission.gfx950_candidates(*shape)
    assert len(candidates) <= 4
    assert any(isinstance(config, Portable) and config.hardware_conversion for config in candidates)
    native_splits = {config.splits > 1 for config in candidates if isinstance(config, Gfx950)}
    assert shape[2] != 7168 or native_splits == {False, True}


@pytest.mark.parametrize("row", [SECOND, THIRD, Aiter()], ids=str)
def test_a_pasted_row_becomes_the_first_candidate(monkeypatch, row):
    monkeypatch.setattr(submission, "load_aiter", object)
    monkeypatch.setitem(GFX950_TABLE, (64, 7168, 2048), row)
    assert submission.gfx950_candidates(64, 7168, 2048)[0] == row


@pytest.mark.gpu
@pytest.mark.parametrize("order", [1, -1])
def test_on_a_real_gpu_the_faster_wins(order):
    """The slower has 11 programs for the whole GPU. Where it stands in the list must not matter."""
    shape, fast, slow = (16, 2816, 7168), Portable(16, 64, 128, 4, 7), Portable(16, 256, 64, 4, 1)
    first, second = [fast, slow][::order]
    with dispatching(
        architecture_of=lambda _: "hip:gfx950",
        choose_portable=lambda *_, **__: Portable(16, 32, 128, 4, 1),
        GFX950_TABLE={shape: first},
        _GFX950_RIVALS={shape: (second,)},
    ):
        assert _chosen(varied(*shape, device="cuda")).path == f"{fast}, chosen in a race of 2"
