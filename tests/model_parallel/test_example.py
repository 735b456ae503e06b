import re

import pytest

from tests.support.launch import forked_ranks


def train(folder, ranks, *flags):
    script = "examples/mixture_of_experts.py", "--checkpoint", str(folder), *flags
    output = forked_ranks(*script, ranks=ranks).stdout
    return [float(each) for each in re.findall(r"(?:loss|norm) ([\d.]+)", output)]


def test_the_mixture_of_experts_trains_on_four_ranks_and_resumes_on_two(tmp_path):
    begun = train(tmp_path / "run", 4, "--tensor-parallel-size", "2", "--steps", "20")
    resumed = train(tmp_path / "run", 2, "--steps", "40")
    alone = train(tmp_path / "alone", 1, "--steps", "40")
    assert len(begun) == len(resumed) == 8 and alone[-2] < alone[0] / 2
    assert begun + resumed == pytest.approx(alone, abs=1e-4)
