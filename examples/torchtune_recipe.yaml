# A torchtune recipe with stepscope, small enough for a CPU:
#
#   tune run full_finetune_single_device --config torchtune_recipe.yaml \
#     model_dir=DIR data_file=FILE.json output_dir=DIR
metric_logger:
  _component_: stepscope.torchtune.MetricLogger
  log_dir: ${output_dir}

model:
  _component_: torchtune.models.llama2.llama2
  vocab_size: 128
  num_layers: 2
  num_heads: 2
  num_kv_heads: 2
  embed_dim: 32
  intermediate_dim: 64
  max_seq_len: 128
tokenizer:
  _component_: torchtune.models.llama2.llama2_tokenizer
  path: ${model_dir}/tokenizer.model
checkpointer:
  _component_: torchtune.training.FullModelTorchTuneCheckpointer
  checkpoint_dir: ${model_dir}
  checkpoint_files: [model.pt]
  output_dir: ${output_dir}
  model_type: LLAMA2
dataset:
  _component_: torchtune.datasets.text_completion_dataset
  source: json
  data_files: ${data_file}
  column: text
  split: train
optimizer:
  _component_: torch.optim.AdamW
  lr: 1e-3
loss:
  _component_: torchtune.modules.loss.CEWithChunkedOutputLoss

device: cpu
dtype: fp32
seed: 0
shuffle: false
epochs: 1
batch_size: 2
gradient_accumulation_steps: 2
max_steps_per_epoch: null
optimizer_in_bwd: false
compile: false
enable_activation_checkpointing: false
resume_from_checkpoint: false
