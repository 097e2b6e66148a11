"""FLOPs of every causal architecture that trains when shrunk, against torch's counter."""

from one_architecture import prepare
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES


def test_no_architecture_is_off_by_5_percent_and_few_have_no_count():
    ratios = {}
    for name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        try:
            measure = prepare(name)
        except Exception:
            continue
        ratios[name] = measure()
    unknown = sorted(name for name, ratio in ratios.items() if ratio is None)
    off = {name: round(r, 3) for name, r in ratios.items() if r and abs(r - 1) > 0.05}
    print(f"{len(ratios)} train; no count for {unknown}; off: {off}")
    assert len(ratios) >= 120
    assert off == {}
    assert len(unknown) <= 0.05 * len(ratios)
