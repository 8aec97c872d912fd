"""The benchmark of another card's plans."""

import pytest

from benchmarks import other_cards
from benchmarks.layers import cases as layers
from benchmarks.other_cards import Times
from benchmarks.survey import cases
from benchmarks.survey.records import Record
from pallas_conv._src.spec import device


def test_the_card_has_a_kernel_where_auto_would_take_xla(monkeypatch):
    monkeypatch.setattr(device, "current", lambda platform=None: device.H100)
    case = cases._case(*layers.select(["resnet50_reduce_14"]), "forward")
    plans = other_cards.entrants("L4", case)
    assert [str(plan).split()[0][-4:] for plan in plans] == ["xla", "sm90", "sm80", "sm80"]
    assert [plan.spec.device.sms for plan in plans] == [132, 132, 132, 58]
    assert not any(plan.interpret for plan in plans)


def test_only_hoppers_side_takes_a_tile_from_its_shipped_table(monkeypatch):
    monkeypatch.setattr(device, "current", lambda platform=None: device.H100)
    plans = other_cards.entrants("L4", cases._case(*layers.select(["resnext_14x512_g32"]), "dw"))
    assert ["shipped table" in plan.reason for plan in plans] == [False, True, False, False]


def test_the_table_has_geometric_means():
    times = {
        "mobilenet_112x32 forward": Times(xla=8, hopper=1, own=9, card=1),
        "mamba_causal_k4 forward": Times(xla=8, hopper=1, own=9, card=4),
        "mamba_causal_k4 dw": Times(xla=4, hopper=2, own=9, card=4),
    }
    [row] = [line for line in other_cards.report(times, "card").splitlines() if "depthwise" in line]
    cells = [cell.strip() for cell in row.split("|")[2:-1]]
    assert cells == ["4.00×", "", "", "1.00×", "2.52×", "0.50×"]


@pytest.mark.parametrize("lost", [0, 1])
def test_two_sides_may_share_a_plan_but_none_may_lack_a_time(lost, monkeypatch, capsys):
    def measure_all(chosen, entrants, *_):
        names = [str(plan) for plan in entrants(case)]
        yield [Record(case.name, dict(zip(names[lost:], [8, 1, 2, 2][lost:], strict=True)))]

    case = cases._case(*layers.select(["vit_patch16"]), "forward")
    monkeypatch.setattr(device, "current", lambda platform=None: device.H100)
    monkeypatch.setattr(other_cards, "chosen_cases", lambda: [case])
    monkeypatch.setattr(other_cards.measure, "measure_all", measure_all)
    plans = other_cards.entrants("A100", case)
    monkeypatch.setattr(other_cards, "entrants", lambda *_: [*plans[:3], plans[2]])
    assert other_cards.main(["A100"]) == lost
    assert capsys.readouterr().out.count("0.50×") == (0 if lost else 2)


@pytest.mark.parametrize("card", ["T4", "H100", "B200", "a card"])
def test_a_card_without_those_kernels_is_refused(card, capsys):
    with pytest.raises(SystemExit):
        other_cards.main([card])
    assert repr(card) in capsys.readouterr().err
