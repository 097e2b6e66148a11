"""Fails when a private name that stepscope relies on has moved."""

import inspect
import re

import torch
import transformers

import tiny
from stepscope._torch import compat, models
from stepscope.hf import _compat


def test_torch_names():
    network = torch.nn.Linear(1, 1)
    assert isinstance(iter(torch.utils.data.DataLoader([1])), compat.LoaderIterator)
    assert type(iter(torch.utils.data.DataLoader([1]))) in compat.batch_makers()
    assert compat.wrapped_module(torch.compile(network, backend="eager")) is network
    assert not compat.is_compiled(network)
    network.compile(backend="eager")
    assert compat.is_compiled(network)
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    assert compat.has_compiled()
    assert len(list(compat.dense_parts(torch.eye(2).to_sparse()))) == 2


def test_trainer_names(tmp_path):
    trainer = tiny.trainer(tmp_path, [])
    assert hasattr(trainer, _compat.SAVE_CHECKPOINT)
    arguments = inspect.signature(getattr(type(trainer), _compat.TRAINING_LOOP)).parameters
    assert {"resume_from_checkpoint", "trial"} <= arguments.keys()
    assert hasattr(trainer, "_get_output_dir")
    assert all(hasattr(owner, name) for owner, name in _compat.loop_methods(trainer))
    assert _compat.samples_as_the_trainer_does(trainer)
    assert _compat.can_recompute(trainer.model)


def test_the_models_listed_as_not_shifting_their_labels_do_not():
    names = transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    for model_type in models._UNSHIFTED_MODEL_TYPES & names.keys():
        source = inspect.getsource(getattr(transformers, names[model_type]).forward)
        assert not re.search(r"loss_function|shift_labels", source), model_type
