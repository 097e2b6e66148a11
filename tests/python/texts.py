"""Text of uneven lengths, and a tokenizer with one token for each word."""

import tokenizers
import transformers

WORDS = "the quick brown fox jumps over a lazy dog while we measure it".split()
TEXTS = [" ".join(WORDS[: 3 + index]) for index in range(8)]


def word_tokenizer():
    vocabulary = {word: i for i, word in enumerate(["<pad>", "<unk>", "<eos>", *WORDS])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="<pad>",
        unk_token="<unk>",
        eos_token="<eos>",
        model_input_names=["input_ids", "attention_mask"],
    )
