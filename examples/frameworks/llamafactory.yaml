# stepscope run -- llamafactory-cli train llamafactory.yaml
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
template: chatml
stage: sft
do_train: true
finetuning_type: lora
dataset_dir: .
dataset: chats
cutoff_len: 256
per_device_train_batch_size: 2
gradient_accumulation_steps: 2
num_train_epochs: 2
logging_steps: 1
output_dir: out
report_to: none
