import pytest
from recipes import REAL, SAMPLES, fine_tune


@pytest.mark.parametrize(
    "changes", [{}, {"sample_packing": True, "micro_batch_size": 1}], ids=["padded", "packed"]
)
def test_the_recipe(tmp_path, changes):
    ours = {"base_model": "model", "include_tkps": True}
    summary, state = fine_tune(tmp_path, "axolotl", "axolotl train", **ours | changes)
    tokens, theirs = summary["tokens"], state["log_history"][-1]
    assert tokens["slots"] == theirs["tokens/total"]
    assert tokens["supervised"] == theirs["tokens/trainable"]
    assert (tokens["real"], summary["samples"]["count"]) == (REAL, SAMPLES)
