import pytest
import sympy
from torch.utils._sympy.functions import FloorDiv, Max

from torchblame.target.hosts import algebra

x, positive_x = sympy.Symbol("x", integer=True), sympy.Symbol("x", integer=True, positive=True)
INDICES = [
    FloorDiv(4 * x + 4, 3) - x * (x + 1) + x**2,
    sympy.sqrt(x**2 + 2 * x + 1) + (x**2 - 1) / (x - 1),
    sympy.sqrt(positive_x**2 + 2 * positive_x + 1) + (positive_x**2 - 1) / (positive_x - 1),
    Max(x, 2) + x * (x + 1),
    sympy.Max(x, 2) + x * (x + 1),
]


@pytest.fixture
def asked(monkeypatch):
    """What sympy itself has been asked."""
    questions, simplify = [], sympy.simplify
    monkeypatch.setattr(algebra, "WORTH_KEEPING", 0)
    monkeypatch.setattr(sympy, "simplify", lambda index, **more: questions.append(index) or simplify(index, **more))
    return questions


def simplified(folder, **more):
    with algebra.shared_in(folder):
        return [sympy.simplify(index, **more) for index in INDICES]


def test_each_question_is_worked_out_once_and_lookalikes_are_told_apart(asked, tmp_path):
    first, second = simplified(tmp_path), simplified(tmp_path)
    assert asked == INDICES
    assert first == second == list(map(sympy.simplify, INDICES))


def test_a_damaged_or_misfiled_answer_is_worked_out_again(asked, tmp_path):
    expected = simplified(tmp_path)
    one, two, three, *_ = tmp_path.iterdir()
    one.write_bytes(b"\x80")
    two.write_bytes(three.read_bytes())
    assert (simplified(tmp_path), len(asked)) == (expected, len(INDICES) + 2)


def test_a_question_with_options_and_a_folder_that_cannot_be_made(asked, tmp_path):
    (tmp_path / "file").touch()
    assert simplified(tmp_path / "file" / "below") == simplified(tmp_path)
    simplified(tmp_path, ratio=1)
    assert asked == INDICES * 3
